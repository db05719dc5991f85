"""The trial run: it trains two steps, saves a checkpoint, resumes for a third step, and exports."""

from collections.abc import Iterator
from pathlib import Path

from megarl.algorithms.roles import logprob_temperature, trainer_configs, uses_engines
from megarl.batch.rollout_files import read_rollouts
from megarl.chat.processor import load_processor
from megarl.checks.finding import Finding
from megarl.checks.preflight import run_checks
from megarl.checks.preflight.small_config import STEPS, parallelisms_of, small_config, small_layouts
from megarl.checks.preflight.tiny_model import load_reference
from megarl.cluster.placement import Placement
from megarl.cluster.runtime import ray_session
from megarl.config import Config
from megarl.config.schema.trainer import TrainerConfig
from megarl.controller import runs
from megarl.metrics.loggers import read_metrics
from megarl.models.architecture import Architecture

_RANKS = 4  # of all trainers together


def trial_configs(real: Config, placement: Placement, model: Architecture, folder: Path) -> list[Config]:
    """Returns the tiny `model`'s configs before and after the resume. `placement` is the real run's."""
    first = small_config(real, model, folder)
    configs = [first, first.updated({"run.steps": first.run.steps + 1})]
    ranks_per_role = _RANKS // len(trainer_configs(real))
    for role in trainer_configs(real):
        layouts = small_layouts(_real_layout(real, placement, role), model, ranks_per_role)
        configs = [
            config.updated({role: config.trainer(role).updated(layout)})
            for config, layout in zip(configs, layouts, strict=True)
        ]
    return configs


def describe_layouts(real: Config, placement: Placement, configs: list[Config]) -> Iterator[Finding]:
    for role in trainer_configs(real):
        before, after = (parallelisms_of(config.trainer(role).model_dump()) for config in configs)
        detail = _describe_parallelisms(before)
        if after != before:
            detail += f", and after the resume {_describe_parallelisms(after)}"
        yield Finding("ok", f"the {role}'s layout", detail)
        wanted = parallelisms_of(_real_layout(real, placement, role).model_dump())
        if left_out := [f"{role}.{kind}" for kind in wanted if kind not in before + after]:
            yield Finding("skipped", ", ".join(left_out), f"does not fit the tiny model on {_RANKS} ranks")


def run_and_check(configs: list[Config], folder: Path) -> list[Finding]:
    configs = [runs.check(config).config for config in configs]  # before Ray starts
    with ray_session(None):
        for config in configs:
            if runs.train(config) < config.run.steps:
                raise KeyboardInterrupt  # it saved and stopped, on SIGTERM
    run = folder / "run"
    config = configs[0]
    runs.export(run, folder / "export", STEPS)
    steps = read_metrics(run)
    batches = [step.batch for step in read_rollouts(run)]

    findings = [run_checks.check_updates(steps)]
    if uses_engines(config):
        findings = [
            *run_checks.check_rewards(batches),
            *findings,
            run_checks.check_engine_logprobs(batches, steps),
        ]
    for subject, batch, weights in (
        ("trainer against transformers", batches[0], "model"),
        ("resumed trainer against the exported checkpoint", batches[STEPS], "export"),
    ):
        reference = load_reference(folder / weights, config.model)
        processor = load_processor(folder / weights, config.model.processor) if any(batch.images) else None
        temperature = logprob_temperature(config)
        findings.append(run_checks.check_trainer_logprobs(subject, batch, reference, processor, temperature))
    return findings


def _real_layout(real: Config, placement: Placement, role: str) -> TrainerConfig:
    """Returns the role's real layout, with `dp` worked out from its number of GPUs."""
    trainer = real.trainer(role)
    return trainer.updated({"dp": len(placement.trainers[role]) // trainer.replica_size})


def _describe_parallelisms(kinds: list[str]) -> str:
    return " ".join(f"{kind}=2" for kind in kinds) or "one rank"
