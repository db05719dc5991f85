"""An SGLang plug-in that fails a weight update if it fails on any of an engine's ranks.

SGLang answers with the first rank's outcome alone. If another ran out of memory, say, the engine would go on
sampling with a part of its old weights.
"""

from typing import Any

_UPDATER = "sglang.srt.managers.scheduler_components.weight_updater.SchedulerWeightUpdaterManager"


def register() -> None:
    """The entry point. An update from tensors needs no hook, since a rank that fails in it exits."""
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    HookRegistry.register(f"{_UPDATER}.update_weights_from_distributed", _first_failure, HookType.AFTER)


def _first_failure(reply: Any, updater: Any, _request: Any) -> Any:
    import torch.distributed as dist

    outcomes: list[Any] = [None] * updater.tp_cpu_group.size()
    dist.all_gather_object(outcomes, (reply.success, reply.message), updater.tp_cpu_group)
    for rank, (success, message) in enumerate(outcomes):
        if not success:
            return type(reply)(success=False, message=f"rank {rank}: {message}")
    return reply
