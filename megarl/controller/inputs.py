"""Reads and checks everything that a run needs, before any worker starts."""

import hashlib
import itertools
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import torch

from megarl import algorithms
from megarl.batch import Batch
from megarl.batch.rollout_files import read_rollouts
from megarl.config import Config
from megarl.config.env_variables import check_references
from megarl.config.epochs import resolve_epochs
from megarl.config.objective import check_objective
from megarl.config.schema.tasks import naming_task
from megarl.controller.frozen_checks import check_frozen
from megarl.controller.task_prompts import read_task_prompts, require_sources
from megarl.data import Prompt, fingerprint_of_tasks
from megarl.engines.server import check_engine
from megarl.errors import InputError
from megarl.metrics.loggers import check_loggers
from megarl.models.architecture import Architecture
from megarl.models.file_checks import check_tokenizer, check_weights
from megarl.models.hf_config import read_architecture
from megarl.models.model_folder import model_folder
from megarl.rollout import plugin_checks
from megarl.rollout.sft_rows import SFTRowBuilder
from megarl.rollout.template_checks import check_chat_template
from megarl.runs.resuming import keep_stored_defaults
from megarl.training.layout import adjust_layout, check_layout

log = logging.getLogger(__name__)

_FROM_FORWARD_PASSES = (
    "old_logprobs",
    "ref_logprobs",
    "teacher_logprobs",
    "values",
    "next_value",
    "logprob_gap",
)


@dataclass(frozen=True)
class Inputs:
    model_files: Path  # config and tokenizer; a hub model's weights are fetched by the nodes
    model: Architecture
    train: Mapping[str, Sequence[Prompt]] = field(default_factory=dict)  # by task
    validation: Sequence[Prompt] = ()
    recorded: Batch | None = field(default=None, repr=False)
    frozen_context: int | None = None  # the most tokens that the teacher and the reference both read

    @cached_property
    def fingerprint(self) -> str | dict[str, str]:
        """A hash of what is trained on."""
        if self.recorded is None:
            return fingerprint_of_tasks(self.train)
        batch, digest = self.recorded, hashlib.sha256()
        for tensor in (batch.group, batch.prompt_ids.values, batch.response_ids.values, batch.reward):
            digest.update(tensor.nan_to_num().contiguous().numpy())
        return digest.hexdigest()


def read_inputs(config: Config, *, train: bool = True) -> Inputs:
    """Under `run.epochs`, this also sets the config's `run.steps`."""
    if config.model.path is None:
        raise InputError("model.path: is required")
    check_references(config)
    if config.is_supervised and not train:
        raise InputError(
            "algorithm.objective: eval grades sampled answers, and sft has no reward; "
            "set algorithm.objective=rl and reward.function"
        )
    if train:
        check_objective(config)
        if config.run.dir:
            keep_stored_defaults(config, Path(config.run.dir))
    folder = model_folder(config.model.path, weights=False)
    model = read_architecture(folder, config.model)
    if Path(config.model.path).is_dir():
        check_weights(folder, model)
    frozen_context = None
    if train:
        for role, trainer in config.trainers.items():
            check_layout(role, trainer, model)
            for reason in adjust_layout(role, trainer, model):
                log.warning("%s", reason)
        algorithms.check_plugins(config)
        check_loggers(config)
        frozen_context = check_frozen(config, folder, model)
        if config.rollout.from_file:
            resolve_epochs(config, prompts=0)
            return Inputs(folder, model, recorded=_read_recorded(config, model))

    require_sources(config, train=train)
    check_tokenizer(folder, model)
    for task, own in config.task_configs.items():
        with naming_task(task):
            if own.uses_reward or not train:
                plugin_checks.check_plugins(own)
            check_chat_template(folder, own.data)
    if config.uses_engines or not train:
        check_engine(config, model, train=train)
    training, validation = read_task_prompts(config, train=train)
    for task, own in config.task_configs.items():
        held_out = [prompt for prompt in validation if prompt.task == task]
        with naming_task(task):
            prompts = itertools.chain(training.get(task, ()), held_out)
            check_chat_template(folder, own.data, prompts, has_agent=bool(own.rollout.agent))
            if config.is_supervised:
                SFTRowBuilder(folder, own.data).check(itertools.chain(training.get(task, ()), held_out))
    return Inputs(folder, model, training, validation, frozen_context=frozen_context)


def _read_recorded(config: Config, model: Architecture) -> Batch:
    """The file as one batch, without what another model computed for it."""
    parts, groups, where = [], 0, f"rollout.from_file: {config.rollout.from_file}"
    for step in read_rollouts(str(config.rollout.from_file)):
        part = step.batch.without(*_FROM_FORWARD_PASSES)
        if not config.actor.replay_experts:
            part = part.without("routed_experts")
        elif "routed_experts" not in part:
            if part.response_ids.lengths.any():
                raise InputError(
                    f"{where} lacks the routed_experts that actor.replay_experts needs; record the rollouts "
                    "with rollout.store_experts=true, or set actor.replay_experts=false"
                )
            part = part.replace(routed_experts=[[]] * len(part))
        ids, group = part.group.unique(return_inverse=True)  # a group's id holds within its step
        parts.append(part.replace(group=group + groups))
        groups += len(ids)
    batch = Batch.cat(parts)
    if (largest := int(torch.cat([batch.prompt_ids.values, batch.response_ids.values]).max())) >= model.vocab:
        raise InputError(f"{where} has the token {largest}, and the model's vocabulary only {model.vocab}")
    lengths = batch.prompt_ids.lengths + batch.response_ids.lengths
    context, limited_by = model.context
    if (longest := int(lengths.where(batch.loss_multiplier > 0, 0).max())) > context:
        raise InputError(f"{where} has a row of {longest} tokens, and the model's {limited_by} is {context}")
    if config.actor.replay_experts:
        expected = (lengths * model.routes_per_token).where(batch.response_ids.lengths > 0, 0)
        if not torch.equal(batch.routed_experts.lengths, expected):
            raise InputError(
                f"{where} has routed_experts that do not fit the model, which makes "
                f"{model.routes_per_token} choices for each token; set actor.replay_experts=false"
            )
    return batch
