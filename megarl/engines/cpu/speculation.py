"""Torch versions of the kernels with which SGLang drafts and verifies a chain of tokens.

A *slot* is a token's place in the KV cache, and `req_to_token` lists each request's slots by position.
"""

import copy
from typing import Any

import torch
from sglang.srt.layers.attention.attention_registry import register_attention_backend
from sglang.srt.mem_cache import allocation, memory_pool
from sglang.srt.speculative import eagle_utils, eagle_worker_common
from sglang.srt.speculative.draft_utils import DraftBackendFactory
from torch import Tensor

from megarl.engines.cpu.kernels import CpuAttention, draw


def replace_kernels() -> None:
    """Assigns them directly: some are None on a CPU, and SGLang's hooks would replace every such None."""
    allocation.assign_req_to_token_pool_func = _assign_slots
    # This prepares for moving slots, which only a tree of drafts needs.
    memory_pool.MHATokenToKVPool._init_kv_copy_and_warmup = lambda _: None
    DraftBackendFactory.create_decode_backend = _draft_steps_backend
    DraftBackendFactory.create_draft_extend_backend = lambda _: None  # the draft keeps its usual backend
    eagle_worker_common.assign_draft_cache_locs_contiguous_func = _read_draft_slots
    eagle_worker_common.fill_bonus_tokens_func = _read_last_tokens
    eagle_utils.build_tree_kernel_efficient_func = _build_chain
    eagle_utils.verify_tree_greedy_func = _accept_while_equal
    eagle_utils.tree_speculative_sampling_target_only = _sample_and_accept
    eagle_utils.top_k_renorm_prob = _keep_top_k
    eagle_utils.top_p_renorm_prob = _keep_top_p
    register_attention_backend("torch_native")(SpeculativeAttention)


class SpeculativeAttention(CpuAttention):
    """Also attends to drafted tokens, which are in the cache although `seq_lens` does not count them."""

    drafted = 0  # in a step of drafting, how many tokens that is

    def forward_decode(  # type: ignore[override]
        self, q: Tensor, k: Tensor, v: Tensor, layer: Any, batch: Any, *args: Any, **options: Any
    ) -> Tensor:
        batch = copy.copy(batch)
        batch.seq_lens = batch.seq_lens + self.drafted
        return super().forward_decode(q, k, v, layer, batch, *args, **options)

    def forward_extend(  # type: ignore[override]
        self, q: Tensor, k: Tensor, v: Tensor, layer: Any, batch: Any, *args: Any, **options: Any
    ) -> Tensor:
        if batch.forward_mode.is_target_verify():
            batch = copy.copy(batch)
            batch.extend_prefix_lens = batch.seq_lens
            batch.extend_seq_lens = torch.full_like(batch.seq_lens, batch.spec_info.draft_token_num)
            batch.seq_lens = batch.seq_lens + batch.extend_seq_lens
        return super().forward_extend(q, k, v, layer, batch, *args, **options)


class _DraftSteps:
    """An attention backend for each step of drafting but the first, whose token is already known."""

    def __init__(self, runner: Any, steps: int) -> None:
        self.attn_backends = [SpeculativeAttention(runner) for _ in range(steps - 1)]
        for drafted, backend in enumerate(self.attn_backends, 1):
            backend.drafted = drafted

    def init_forward_metadata(self, batch: Any) -> None:
        for backend in self.attn_backends:
            backend.init_forward_metadata(batch)


def _draft_steps_backend(factory: Any) -> _DraftSteps | None:
    if factory.speculative_num_steps <= 1:
        return None
    steps = _DraftSteps(factory.draft_model_runner, factory.speculative_num_steps)
    builders = {"torch_native": lambda: ("torch_native", steps)}
    refusal = "{backend_type} cannot draft on a CPU"
    return factory._create_backend("decode_attention_backend", builders, refusal, stamps_children=True)


def next_slots(
    req_pool_indices: Tensor, req_to_token: Tensor, start_offset: Tensor, draft_token_num: int, **_: Any
) -> Tensor:
    """Returns each request's `draft_token_num` slots from its `start_offset` on."""
    positions = start_offset[:, None] + torch.arange(draft_token_num)
    return req_to_token[req_pool_indices[:, None], positions].flatten().long()


def _read_draft_slots(
    requests: Tensor, req_to_token: Tensor, lengths: Tensor, out: Tensor, _top_k: int, count: int, **_: Any
) -> None:
    out.copy_(next_slots(requests, req_to_token, lengths, count))


def _assign_slots(
    requests: Tensor, req_to_token: Tensor, starts: Tensor, ends: Tensor, slots: Tensor, _batch_size: int
) -> None:
    counts = (ends - starts).long()
    first_of_request = (counts.cumsum(0) - counts).repeat_interleave(counts)
    positions = starts.repeat_interleave(counts) + torch.arange(len(slots)) - first_of_request
    req_to_token[requests.repeat_interleave(counts), positions] = slots.to(req_to_token)


def _build_chain(
    _parents: Tensor,
    _scores: Tensor,
    lengths: Tensor,
    _mask: Tensor,
    positions: Tensor,
    indices: Tensor,
    children: Tensor,
    *_: Any,
) -> None:
    """Describes the tree in which each token's only child is the next. Attention needs no mask for it."""
    places = torch.arange(indices.shape[1])
    positions.copy_((lengths[:, None] + places).flatten())
    indices.copy_(torch.arange(indices.numel()).view_as(indices))
    children[:, :-1] = places[1:]


def _accept_while_equal(
    *,
    candidates: Tensor,
    target_predict: Tensor,
    retrieve_index: Tensor,
    predicts: Tensor,
    accept_index: Tensor,
    accept_token_num: Tensor,
    **_: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    """`target_predict` has the policy's token after each candidate. The last three tensors are filled in."""
    is_accepted = torch.ones_like(candidates, dtype=torch.bool)  # the first is no draft
    is_accepted[:, 1:] = (candidates[:, 1:] == target_predict[:, :-1]).cummin(dim=1).values
    predicts.copy_(target_predict.flatten())
    accept_index.copy_(retrieve_index.masked_fill(~is_accepted, -1))
    accept_token_num.copy_(is_accepted.sum(dim=1) - 1)
    return predicts, accept_index, accept_token_num


def _sample_and_accept(*, target_probs: Tensor, retrive_index: Tensor, **tensors: Any) -> None:
    """Every token is drawn from the policy. The drafts decide only how many of them have the right prefix."""
    sampled = draw(target_probs.flatten(0, 1)).view(target_probs.shape[:2])
    _accept_while_equal(target_predict=sampled, retrieve_index=retrive_index, **tensors)


def _read_last_tokens(tokens: Tensor, counts: Tensor, out: Tensor, *_: Any) -> None:
    out.copy_(tokens[torch.arange(len(tokens)), counts - 1])


def _keep_top_k(probs: Tensor, top_ks: Tensor) -> Tensor:
    ranks = probs.argsort(dim=1, descending=True).argsort(dim=1)
    return _renormalised(probs, ranks < top_ks[:, None])


def _keep_top_p(probs: Tensor, top_ps: Tensor) -> Tensor:
    ordered, order = probs.sort(dim=1, descending=True)
    likelier = torch.empty_like(probs).scatter_(1, order, ordered.cumsum(dim=1) - ordered)
    return _renormalised(probs, likelier <= top_ps[:, None])


def _renormalised(probs: Tensor, is_kept: Tensor) -> Tensor:
    kept = probs * is_kept
    return kept / kept.sum(dim=1, keepdim=True)
