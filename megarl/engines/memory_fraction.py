"""Chooses SGLang's `mem_fraction_static`, the share of a GPU that an engine fills with weights and KV cache.

The sizes of CUDA contexts and communication buffers here have not been measured on a GPU. They are meant to
be too large rather than too small.
"""

import math

from megarl.config import Config
from megarl.engines.options import get_option
from megarl.engines.sharding import Sharding

MIB, GIB = 2**20, 2**30
ASSUMED_GPU_BYTES = 80 * GIB
CONTEXT_BYTES = 2 * GIB  # of one process: CUDA's context, its kernels, and the libraries' workspaces
_COMMUNICATOR_BYTES = GIB // 2  # NCCL's buffers for one process group
_DEEP_EP_BYTES = 2 * GIB
# SGLang's defaults, for GPUs with less memory than the key in GiB. The values are the tokens of a prefill
# chunk, the largest batch that gets a CUDA graph if `tp` is below 4, and the same for a larger `tp`.
_DEFAULTS_BY_GIB = {
    20: (2048, 8, 8),
    35: (4096, 48, 160),
    60: (4096, 32, 160),
    160: (8192, 256, 512),
    math.inf: (16384, 512, 512),
}


def default_mem_fraction(config: Config, gpu_bytes: float) -> float:
    """Returns what SGLang would choose on a GPU of its own, minus what a colocated actor leaves on it."""
    free = gpu_bytes - _runtime_bytes(config, gpu_bytes) - left_by_actor(config)
    return max(0.01, math.floor(100 * free / gpu_bytes) / 100)


def left_by_actor(config: Config) -> int:
    """Returns the bytes that a colocated actor's rank keeps on its GPU after offloading all its tensors."""
    if not config.cluster.colocate:
        return 0
    actor = config.actor
    communicators = 2  # one for all ranks, and one for data parallelism
    communicators += sum(size > 1 for size in (actor.tp, actor.pp, actor.cp, actor.etp))
    if actor.ep > 1:
        communicators += 2  # expert parallelism, and the experts' own data parallelism
    return CONTEXT_BYTES + communicators * _COMMUNICATOR_BYTES + (_DEEP_EP_BYTES if actor.deep_ep else 0)


def left_by_engine(config: Config) -> int:
    """Returns the bytes that a colocated engine's rank keeps on its GPU after releasing its memory."""
    if not config.cluster.colocate:
        return 0
    return CONTEXT_BYTES + (_DEEP_EP_BYTES if Sharding.of(config).all_to_all else 0)


def _runtime_bytes(config: Config, gpu_bytes: float) -> float:
    """Returns what SGLang keeps free for activations and CUDA graphs, by the rule in its `memory_hook.py`."""
    options = config.rollout.sglang_options
    sharding = Sharding.of(config)
    defaults = next(sizes for gib, sizes in _DEFAULTS_BY_GIB.items() if gpu_bytes < gib * GIB)
    chunk, small_tp_batch, large_tp_batch = defaults
    chunk = int(get_option(options, "chunked_prefill_size") or chunk)
    if chunk < 0:  # prompts are not cut into chunks
        chunk = 16384
    default_batch = small_tp_batch if sharding.tp < 4 else large_tp_batch
    batch = int(get_option(options, "cuda_graph_max_bs_decode") or default_batch)
    mib = 512 + 1.5 * max(chunk, 2048) + 128 * sharding.tp + 2 * batch
    if sharding.attn_dp > 1:
        mib += (4.5 if batch > 300 else 3) * batch * sharding.attn_dp
    if not config.cluster.colocate:
        mib += 512  # the graphs for prefill
    if gpu_bytes > 60 * GIB:
        mib = max(mib, 10 * 1024)
    return mib * MIB + (_DEEP_EP_BYTES if sharding.all_to_all else 0)
