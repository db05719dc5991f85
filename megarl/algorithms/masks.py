"""The one place that decides which samples train, which count in their group's baseline, and why."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from megarl.algorithms.objectives import load_objective
from megarl.batch import Batch
from megarl.batch.episodes import EpisodeIndex
from megarl.batch.mask_reasons import Reason
from megarl.config import Config
from megarl.config.schema.mask import rule_name
from megarl.errors import InputError
from megarl.utils.plugins import load_plugin


def apply_mask(batch: Batch, config: Config) -> Batch:
    """Adds three `[B]` fields. A reason that holds for one row of an episode holds for all its rows.

    - `reasons`: why the row is masked, as bits of `Reason`; 0 if it is not.
    - `sample_mask`: 0 for a masked row, and otherwise its prompt's `loss_multiplier`.
    - `votes`: whether the row counts in its group's baseline. A masked row does only if all its reasons
      are in `mask.keep_in_baseline`.
    """
    settings, episodes = config.mask, EpisodeIndex(batch)

    def whole_episodes(rows: Tensor) -> Tensor:
        return episodes.any(rows)[episodes.of_row]

    is_unused_prompt = whole_episodes(batch.loss_multiplier == 0)
    is_overlong = batch.truncated & ~(batch.looping & settings.train_on_loops)
    lacks_reward = ~batch.reward.isfinite() & ~is_unused_prompt
    built_in = {
        Reason.PROMPT: is_unused_prompt,
        Reason.ENV: batch.mask_sample & settings.env_flags,
        Reason.TRUNCATED: is_overlong & settings.overlong_filtering,
        Reason.OUT_OF_TURNS: masked_for_turns(batch, config),
        Reason.REWARD_ERROR: lacks_reward & load_objective(config).needs_reward,
        Reason.MISMATCH: batch.logprob_gap > (settings.max_logprob_gap or torch.inf),
    }
    by_rule = {name: whole_episodes(rows) for name, rows in _apply_rules(batch, config).items()}
    masks = [(reason, str(reason.name).lower(), whole_episodes(rows)) for reason, rows in built_in.items()]
    masks += [(Reason.CUSTOM, name, rows) for name, rows in by_rule.items()]

    reasons = torch.zeros(len(batch), dtype=torch.int64)
    in_baseline = torch.ones(len(batch), dtype=torch.bool)
    for reason, name, rows in masks:
        reasons[rows] |= reason.value
        if name not in settings.keep_in_baseline:
            in_baseline &= ~rows
    if named := {name: rows for name, rows in by_rule.items() if name != "custom"}:
        batch = batch.replace(masked_by_rule=named)
    sample_mask = batch.loss_multiplier.where(reasons == 0, 0)
    return batch.replace(reasons=reasons, sample_mask=sample_mask, votes=in_baseline)


def masked_for_turns(batch: Batch, config: Config) -> Tensor:
    """Returns the rows that turn limit filtering masks. Raises if the batch does not say which those are."""
    if not config.mask.turn_limit_filtering:
        return torch.zeros(len(batch), dtype=torch.bool)
    if "out_of_turns" not in batch:
        raise InputError(
            "mask.turn_limit_filtering: needs the column out_of_turns, which these rollouts lack. Earlier "
            "releases did not store it"
        )
    return batch.out_of_turns


def load_rules(config: Config) -> dict[str, Callable[[Batch], Any]]:
    return {spec: load_plugin("mask.rules", spec) for spec in config.mask.rules}


def _apply_rules(batch: Batch, config: Config) -> dict[str, Tensor]:
    """The rows that the user's rules mask, by the rule's name. Rules of one name are one reason."""
    masked: dict[str, Tensor] = {}
    for spec, rule in load_rules(config).items():
        result = rule(batch)
        try:
            rows = torch.as_tensor(result, dtype=torch.bool).reshape(len(batch))
        except (TypeError, ValueError, RuntimeError):
            raise InputError(f"mask.rules: {spec} must return a bool for each of {len(batch)} rows") from None
        masked[rule_name(spec)] = rows | masked.get(rule_name(spec), False)
    return masked
