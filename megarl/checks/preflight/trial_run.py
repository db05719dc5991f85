"""Two steps, a checkpoint, and a third step after a resume."""

from collections.abc import Iterator
from pathlib import Path

from megarl.algorithms.roles import logprob_temperature, trainer_configs, uses_engines
from megarl.batch.rollout_files import read_rollouts
from megarl.checks.finding import Finding
from megarl.checks.preflight import verdicts
from megarl.checks.preflight.small_config import STEPS, small_config
from megarl.checks.preflight.small_layouts import kinds_of, small_layouts
from megarl.checks.preflight.tiny_model import load_reference
from megarl.cluster.placement import Placement
from megarl.cluster.runtime import ray_session
from megarl.config import Config
from megarl.config.schema.trainer import TrainerConfig
from megarl.controller import runs
from megarl.metrics.loggers import read_metrics
from megarl.models.architecture import Architecture

_RANKS = 4  # of all trainers together


def stages(real: Config, placement: Placement, model: Architecture, folder: Path) -> list[Config]:
    """The configs before and after the resume, for the tiny `model`. `placement` is the real run's."""
    first = small_config(real, model, folder)
    configs = [first, first.updated({"run.steps": first.run.steps + 1})]
    for role in trainer_configs(real):
        layouts = small_layouts(_settled(real, placement, role), model, _RANKS // len(trainer_configs(real)))
        configs = [
            config.updated({role: config.trainer(role).updated(layout)})
            for config, layout in zip(configs, layouts, strict=True)
        ]
    return configs


def describe_layouts(real: Config, placement: Placement, configs: list[Config]) -> Iterator[Finding]:
    for role in trainer_configs(real):
        before, after = (kinds_of(config.trainer(role).model_dump()) for config in configs)
        detail = _spell(before) + ("" if after == before else f", and after the resume {_spell(after)}")
        yield Finding("ok", f"the {role}'s layout", detail)
        wanted = kinds_of(_settled(real, placement, role).model_dump())
        if left_out := [f"{role}.{kind}" for kind in wanted if kind not in before + after]:
            yield Finding("skipped", ", ".join(left_out), f"no room in {_RANKS} ranks of the tiny model")


def run_and_judge(configs: list[Config], folder: Path) -> list[Finding]:
    configs = [runs.check(config).config for config in configs]  # before Ray starts
    with ray_session(None):
        for config in configs:
            if runs.train(config) < config.run.steps:
                raise KeyboardInterrupt  # it saved and stopped, on SIGTERM
    run, config = folder / "run", configs[0]
    runs.export(run, folder / "export", STEPS)
    steps = read_metrics(run)
    batches = [step.batch for step in read_rollouts(run)]

    findings = [verdicts.judge_updates(steps)]
    if uses_engines(config):
        findings = [*verdicts.judge_gradings(batches), *findings, verdicts.judge_engine(batches, steps)]
    for subject, batch, weights in (
        ("trainer against transformers", batches[0], "model"),
        ("resumed trainer against the exported checkpoint", batches[STEPS], "export"),
    ):
        reference = load_reference(folder / weights, config.model)
        findings.append(verdicts.judge_trainer(subject, batch, reference, logprob_temperature(config)))
    return findings


def _settled(real: Config, placement: Placement, role: str) -> TrainerConfig:
    """The real layout, with the data parallelism that the GPUs leave."""
    trainer = real.trainer(role)
    return trainer.updated({"dp": len(placement.trainers[role]) // trainer.replica_size})


def _spell(kinds: list[str]) -> str:
    return " ".join(f"{kind}=2" for kind in kinds) or "one rank"
