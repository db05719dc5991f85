"""A stand-in for `deep_ep`: the calls that Megatron's flex dispatcher makes, over gloo."""

import types

import torch
import torch.distributed as dist

from tests.support.transformer_engine_on_cpu.kernels import CALLS


class EventHandle:
    pass


class EventOverlap:
    def __init__(self, event=None):
        pass

    def current_stream_wait(self):
        pass


class Buffer:
    """A token goes once to each rank that has one of its experts. A handle is the routes that were taken."""

    def __init__(self, group, num_nvl_bytes, num_rdma_bytes):
        self.group, self.num_nvl_bytes, self.num_rdma_bytes = group, num_nvl_bytes, num_rdma_bytes

    @staticmethod
    def set_num_sms(new_num_sms):
        pass

    @staticmethod
    def get_dispatch_config(num_ranks):
        def size(hidden_bytes, ranks):
            return 1

        return types.SimpleNamespace(get_nvl_buffer_size_hint=size, get_rdma_buffer_size_hint=size)

    get_combine_config = get_dispatch_config

    def get_dispatch_layout(
        self, topk_idx, num_experts, previous_event, async_finish, allocate_on_comm_stream
    ):
        ranks = topk_idx // (num_experts // self.group.size())
        is_token_in_rank = (ranks[:, :, None] == torch.arange(self.group.size())).any(1)
        per_expert = topk_idx.flatten().bincount(minlength=num_experts)
        return is_token_in_rank.sum(0), None, per_expert, is_token_in_rank, EventOverlap()

    def dispatch(
        self,
        x,
        handle=None,
        num_tokens_per_rank=None,
        num_tokens_per_rdma_rank=None,
        is_token_in_rank=None,
        num_tokens_per_expert=None,
        topk_idx=None,
        topk_weights=None,
        previous_event=None,
        async_finish=False,
        allocate_on_comm_stream=False,
    ):
        CALLS["deep_ep_dispatch"] += 1
        if handle:
            return self._send(x, handle), None, None, None, None, EventOverlap()
        arriving = torch.empty_like(num_tokens_per_rank)
        dist.all_to_all_single(arriving, num_tokens_per_rank, group=self.group)
        handle = is_token_in_rank.T.nonzero()[:, 1], num_tokens_per_rank.tolist(), arriving.tolist(), len(x)
        own = len(num_tokens_per_expert) // self.group.size()
        experts = self._send(topk_idx, handle) - own * self.group.rank()
        here = (experts >= 0) & (experts < own)
        weights = self._send(topk_weights, handle) * here
        counts = experts[here].bincount(minlength=own).tolist()
        return self._send(x, handle), experts.where(here, -1), weights, counts, handle, EventOverlap()

    def combine(
        self,
        x,
        handle,
        topk_weights=None,
        previous_event=None,
        async_finish=False,
        allocate_on_comm_stream=False,
    ):
        weights = None if topk_weights is None else self._add_up(topk_weights, handle)
        return self._add_up(x, handle), weights, EventOverlap()

    def _send(self, rows, handle):
        tokens, leaving, arriving, _ = handle
        received = rows.new_empty(sum(arriving), *rows.shape[1:])
        dist.all_to_all_single(received, rows[tokens], arriving, leaving, group=self.group)
        return received

    def _add_up(self, rows, handle):
        tokens, leaving, arriving, count = handle
        returned = rows.new_empty(len(tokens), *rows.shape[1:])
        dist.all_to_all_single(returned, rows.contiguous(), leaving, arriving, group=self.group)
        return rows.new_zeros(count, *rows.shape[1:]).index_add(0, tokens, returned)
