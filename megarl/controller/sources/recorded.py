"""A rollout file as the source: the same batch at every step, for tests and benchmarks of the trainer."""

import hashlib
from collections.abc import Iterator, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Self

import torch

from megarl.algorithms.masks import masked_for_turns
from megarl.batch import Batch
from megarl.batch.rollout_files import RolloutStep, read_rollouts
from megarl.chat.images import ImageError, ImageStore
from megarl.cluster.object_store import store_batch
from megarl.config import Config
from megarl.controller.frozen_checks import why_frozen_models_refuse_images
from megarl.controller.sources.source import Inputs, ModelInfo, Source, SourceData
from megarl.controller.startup import Startup
from megarl.controller.timing import Timer
from megarl.errors import InputError
from megarl.models.architecture import Architecture
from megarl.runs.resuming import StartPoint
from megarl.runs.run_folder import RunFolder

# Another model computed these, so this run computes them again.
_FROM_FORWARD_PASSES = (
    "old_logprobs",
    "ref_logprobs",
    "teacher_logprobs",
    "values",
    "next_value",
    "logprob_gap",
)


class RecordedSource(Source):
    def __init__(self, batch: Batch) -> None:
        self.positions = {}
        self.sampling_metrics = {}
        self._batch = store_batch(batch)

    @classmethod
    def read_data(cls, config: Config, model: ModelInfo) -> SourceData:
        path = str(config.rollout.from_file)
        steps = list(read_rollouts(path))
        batch = _join_steps(path, steps, config.actor.replay_experts)
        masked_for_turns(batch, config)  # a missing column is refused before any worker starts
        _check_fits_model(path, batch, model.architecture, config.actor.replay_experts)
        image_names = _check_images(path, steps, config, model.architecture)
        return SourceData(_fingerprint(batch, image_names), steps_per_epoch=Fraction(1), recorded=batch)

    @classmethod
    def describe_data(cls, config: Config) -> tuple[Config, list[str]]:
        path = Path(str(config.rollout.from_file))
        if not path.exists():
            return config, [f"rollout.from_file: {path}: no such file (training needs it)"]
        return config, [f"rollout.from_file: {sum(len(step.batch) for step in read_rollouts(path)):,} rows"]

    @classmethod
    def count_steps_per_epoch(cls, config: Config, prompt_counts: dict[str, int]) -> Fraction:
        return Fraction(1)

    @classmethod
    def start(cls, startup: Startup, inputs: Inputs, folder: RunFolder, start: StartPoint) -> Self:
        startup.prepare_training(folder)
        startup.launch_ranks()
        startup.build_trainers(start.checkpoint)
        assert inputs.data.recorded is not None
        return cls(inputs.data.recorded)

    def generate(
        self, step: int, weight_version: int, timer: Timer, *, whole: bool
    ) -> Iterator[tuple[Batch, bool]]:
        with timer("rollout"):
            batch = self._batch
        yield batch, True


def _join_steps(path: str, steps: Sequence[RolloutStep], replay_experts: bool) -> Batch:
    """All steps of the file, as one batch."""
    parts = []
    groups_so_far = 0
    for step in steps:
        part = step.batch.without(*_FROM_FORWARD_PASSES)
        if not replay_experts:
            part = part.without("routed_experts")
        elif "routed_experts" not in part:
            if part.response_ids.lengths.any():
                raise InputError(
                    f"rollout.from_file: {path} lacks the routed_experts that actor.replay_experts needs; "
                    "record the rollouts with rollout.store_experts=true, or set actor.replay_experts=false"
                )
            part = part.replace(routed_experts=[[]] * len(part))
        ids, group = part.group.unique(return_inverse=True)  # a group's id is unique only within its step
        parts.append(part.replace(group=group + groups_so_far))
        groups_so_far += len(ids)
    if not all("out_of_turns" in part for part in parts):  # in a run that an earlier release began
        parts = [part.without("out_of_turns") for part in parts]
    return Batch.cat(parts)


def _check_fits_model(path: str, batch: Batch, model: Architecture, replay_experts: bool) -> None:
    where = f"rollout.from_file: {path}"
    largest_id = int(torch.cat([batch.prompt_ids.values, batch.response_ids.values]).max())
    if largest_id >= model.vocab:
        raise InputError(f"{where} has the token {largest_id}, and the model's vocabulary only {model.vocab}")
    lengths = batch.prompt_ids.lengths + batch.response_ids.lengths
    longest = int(lengths.where(batch.loss_multiplier > 0, 0).max())
    context, limited_by = model.context
    if longest > context:
        raise InputError(f"{where} has a row of {longest} tokens, and the model's {limited_by} is {context}")
    if replay_experts:
        expected = (lengths * model.routes_per_token).where(batch.response_ids.lengths > 0, 0)
        if not torch.equal(batch.routed_experts.lengths, expected):
            raise InputError(
                f"{where} has routed_experts that do not fit the model, which makes "
                f"{model.routes_per_token} choices for each token; set actor.replay_experts=false"
            )


def _check_images(path: str, steps: Sequence[RolloutStep], config: Config, model: Architecture) -> list[str]:
    """Decodes each of the rows' images once, and returns a hash of the pixels of each."""
    first_row: dict[str, int] = {}
    for step in steps:
        for row, images in zip(step.rows, step.batch.images, strict=True):
            first_row |= {image: row + 1 for image in images if image not in first_row}
    if not first_row:
        return []
    refusal = why_frozen_models_refuse_images(config) if model.vision else "the model takes only text"
    store = ImageStore(None, config.data.max_image_pixels, refusal)
    names = []
    for image, row in first_row.items():
        try:
            names.append(store.add(Path(image), base=Path()))
        except ImageError as error:
            raise InputError(f"rollout.from_file: {path}: row {row}: {error}") from None
    return names


def _fingerprint(batch: Batch, image_names: list[str]) -> str:
    digest = hashlib.sha256("".join(image_names).encode())
    for tensor in (batch.group, batch.prompt_ids.values, batch.response_ids.values, batch.reward):
        digest.update(tensor.nan_to_num().contiguous().numpy())
    return digest.hexdigest()
