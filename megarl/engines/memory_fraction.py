"""How much of a GPU an engine may fill with weights and cache: SGLang's `mem_fraction_static`.

No GPU has confirmed the sizes of contexts and communication buffers here. They are meant to err upwards.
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
# SGLang's defaults on a GPU of less than so many GiB: the tokens of a prefill chunk, and the largest batch
# that gets a CUDA graph, with a `tp` below 4 and with a larger one.
_DEFAULTS_BY_GIB = {
    20: (2048, 8, 8),
    35: (4096, 48, 160),
    60: (4096, 32, 160),
    160: (8192, 256, 512),
    math.inf: (16384, 512, 512),
}


def default_mem_fraction(config: Config, gpu_bytes: float) -> float:
    """What SGLang would choose on a GPU of its own, less what a colocated actor leaves on the GPU."""
    free = gpu_bytes - _runtime_bytes(config, gpu_bytes) - left_by_actor(config)
    return max(0.01, math.floor(100 * free / gpu_bytes) / 100)


def left_by_actor(config: Config) -> int:
    """The bytes that a colocated actor's rank still holds when all of its tensors are in host memory."""
    if not config.cluster.colocate:
        return 0
    actor = config.actor
    # One for all ranks, one for data parallelism, and one for each other kind. Experts have their own `dp`.
    communicators = (
        2 + sum(size > 1 for size in (actor.tp, actor.pp, actor.cp, actor.etp)) + 2 * (actor.ep > 1)
    )
    return CONTEXT_BYTES + communicators * _COMMUNICATOR_BYTES + (_DEEP_EP_BYTES if actor.deep_ep else 0)


def left_by_engine(config: Config) -> int:
    """The bytes that a colocated engine's rank still holds when it has freed its weights and cache."""
    if not config.cluster.colocate:
        return 0
    return CONTEXT_BYTES + (_DEEP_EP_BYTES if Sharding.of(config).all_to_all else 0)


def _runtime_bytes(config: Config, gpu_bytes: float) -> float:
    """What SGLang keeps free for activations and CUDA graphs, by the rule in its `memory_hook.py`."""
    options = config.rollout.sglang_options
    sharding = Sharding.of(config)
    chunk, narrow, wide = next(sizes for gib, sizes in _DEFAULTS_BY_GIB.items() if gpu_bytes < gib * GIB)
    chunk = int(get_option(options, "chunked_prefill_size") or chunk)
    if chunk < 0:  # prompts are not cut into chunks
        chunk = 16384
    batch = int(get_option(options, "cuda_graph_max_bs_decode") or (narrow if sharding.tp < 4 else wide))
    mib = 512 + 1.5 * max(chunk, 2048) + 128 * sharding.tp + 2 * batch
    if sharding.attn_dp > 1:
        mib += (4.5 if batch > 300 else 3) * batch * sharding.attn_dp
    if not config.cluster.colocate:
        mib += 512  # the graphs for prefill
    if gpu_bytes > 60 * GIB:
        mib = max(mib, 10 * 1024)
    return mib * MIB + (_DEEP_EP_BYTES if sharding.all_to_all else 0)
