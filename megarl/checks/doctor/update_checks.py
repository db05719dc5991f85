"""Checks the trainer's optional libraries, by comparing two updates of a tiny model with and without each.

The baseline uses the *portable* layers: Megatron's own, which need only torch.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from megarl.checks.doctor import tiny_inputs
from megarl.checks.doctor.child import in_new_processes
from megarl.checks.finding import require_below
from megarl.config import Config, load_config
from megarl.training.device import backend, device
from megarl.training.pass_result import PassResult

# Where Transformer Engine is installed, Megatron uses its fused Adam with the portable layers too. So the
# `transformer-engine` check does not compare that Adam with another; only `cpu-adam` does.
_PORTABLE = ["actor.transformer_engine=false", "actor.megatron.gradient_accumulation_fusion=false"]
_TRANSFORMER_ENGINE = ["actor.transformer_engine=true"]
_APEX = ["actor.transformer_engine=false", "actor.megatron.gradient_accumulation_fusion=true"]
_DEEPEP = [*_PORTABLE, "actor.deep_ep=true"]
_LR = 1e-4


def transformer_engine(config: Config, folder: Path) -> str:
    return compare(folder, [tiny_inputs.DENSE, tiny_inputs.EXPERTS], _TRANSFORMER_ENGINE)


def fp8(config: Config, folder: Path) -> str:
    return compare(folder, [tiny_inputs.DENSE], [*_TRANSFORMER_ENGINE, "actor.fp8=true"], limit=0.3)


def apex(config: Config, folder: Path) -> str:
    return compare(folder, [tiny_inputs.DENSE], _APEX)


def cpu_adam(config: Config, folder: Path) -> str:
    return compare(folder, [tiny_inputs.DENSE], [*_PORTABLE, "actor.cpu_adam=true"])


def deepep(config: Config, folder: Path) -> str:
    return compare(folder, [tiny_inputs.EXPERTS], _DEEPEP, ranks=2)


def compare(
    folder: Path, shapes: Sequence[dict[str, Any]], settings: list[str], ranks: int = 1, limit: float = 0.05
) -> str:
    """Compares `settings` with the portable layers. Several ranks use expert parallelism."""
    models = [tiny_inputs.save_model(folder / shape["model_type"], shape) for shape in shapes]
    kernels, errors = in_new_processes(ranks, _compare_on_rank, ranks, folder, models, settings)
    return f"{require_below(limit, errors)} ({kernels})"


def _compare_on_rank(
    rank: int, ranks: int, folder: Path, models: list[Path], settings: list[str]
) -> tuple[str, dict[str, float]]:
    torch.get_device_module(device()).set_device(rank)
    store = dist.FileStore(str(folder / "rendezvous"), ranks)
    dist.init_process_group(backend(), store=store, rank=rank, world_size=ranks)
    gaps, norm_errors = [], []
    for model in models:
        _, expected = _train(model, [*_PORTABLE, f"actor.ep={ranks}"])
        kernels, got = _train(model, [*settings, f"actor.ep={ranks}"])
        for ours, theirs in zip(got, expected, strict=True):
            gaps.append(np.abs(ours.outputs[0] - theirs.outputs[0]).mean())
            norm_errors.append(abs(ours.grad_norm / theirs.grad_norm - 1))
    dist.destroy_process_group()
    return kernels, {"log-prob error": np.max(gaps), "gradient norm error": np.max(norm_errors)}


def _train(model: Path, settings: list[str]) -> tuple[str, list[PassResult]]:
    """Takes two updates, since only the second one's log-probs show what the first did to the weights."""
    from megarl.training.mcore.model_runner import parallel_state
    from megarl.training.mcore.trainer import Trainer

    trainer = Trainer(load_config(None, settings), "actor", model)
    kernels = trainer.describe()
    results = [trainer.update([tiny_inputs.rollouts()], _LR) for _ in range(2)]
    parallel_state.destroy_model_parallel()
    return kernels, results
