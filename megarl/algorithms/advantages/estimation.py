"""Runs the chosen estimator, and keeps masked rows out of its result."""

import itertools
from collections.abc import Callable
from typing import Any

import torch

from megarl.algorithms.advantages.group_baselines import dr_grpo, gdpo, grpo, rloo
from megarl.algorithms.advantages.reward_shaping import shaped_reward
from megarl.algorithms.advantages.token_level import gae_estimator, reinforce_pp_estimator
from megarl.batch import Batch, Ragged
from megarl.batch.episodes import EpisodeIndex, join_episodes
from megarl.config import Config
from megarl.errors import InputError
from megarl.utils.plugins import load_plugin

_PER_ROW = {"grpo": grpo, "dr_grpo": dr_grpo, "rloo": rloo, "gdpo": gdpo}
_PER_TOKEN = {"gae": gae_estimator, "reinforce_pp": reinforce_pp_estimator}
_RESULTS = ("advantage", "token_advantages", "returns")


def load_estimator(config: Config) -> Callable[..., Any]:
    return load_plugin("algorithm.estimator", config.algorithm.estimator, {**_PER_ROW, **_PER_TOKEN})


def estimator_reads_tokens(config: Config) -> bool:
    """Whether it is a built-in one that needs more of a row than its reward and its length."""
    name = config.algorithm.estimator
    kl_in_reward = config.uses_reference and config.algorithm.kl_in == "reward"
    return name in _PER_TOKEN or (name in _PER_ROW and kl_in_reward)


def add_advantages(batch: Batch, config: Config) -> Batch:
    """The masked batch with `advantage`, or with `token_advantages` and, under gae, `returns`.

    Under distill they are the reward's weighted part, to which the loss adds the teacher's.
    """
    batch = Batch(**{name: value for name, value in batch.fields.items() if name not in _RESULTS})
    if config.is_supervised:  # cross-entropy is the policy gradient at an advantage of 1
        return batch.replace(advantage=(batch.sample_mask > 0).double())
    estimate = _estimate_beside_teacher if config.is_distilling else _estimate
    episodes, results = EpisodeIndex(batch), estimate(join_episodes(batch), config)
    if "advantage" in results:
        return batch.replace(advantage=results["advantage"][episodes.of_row])
    lengths = batch.response_ids.lengths
    return batch.replace(**{name: episodes.split(tokens, lengths) for name, tokens in results.items()})


def _estimate(batch: Batch, config: Config) -> dict[str, Any]:
    """Each row is a whole episode here, so no estimator can give one several votes."""
    name, estimator = config.algorithm.estimator, load_estimator(config)
    if name in _PER_ROW:
        results = {"advantage": estimator(batch, shaped_reward(batch, config), config)}
    elif name in _PER_TOKEN:
        results = estimator(batch, config)
    else:
        results = _run_plugin(estimator, batch, config)
    masked = batch.sample_mask == 0
    if "advantage" in results:
        results["advantage"][masked] = 0
    else:
        for row in itertools.compress(results["token_advantages"].rows(), masked.tolist()):
            row.zero_()
    return results


def _estimate_beside_teacher(batch: Batch, config: Config) -> dict[str, Any]:
    """An episode may do without a reward here, and then has no vote."""
    results = _estimate(batch.replace(votes=batch.votes & batch.reward.isfinite()), config)
    weighted = results["advantage"] if "advantage" in results else results["token_advantages"].values
    weighted *= config.algorithm.reward_weight
    return results


def _run_plugin(estimator: Callable[..., Any], batch: Batch, config: Config) -> dict[str, Any]:
    """A user's estimator sees only the voters, so it cannot let another row into a baseline."""
    advantage = torch.zeros_like(batch.reward)
    if not batch.votes.any():
        return {"advantage": advantage}
    voters = batch.replace(reward=shaped_reward(batch, config)).select(batch.votes)
    result = estimator(voters, config)
    try:
        if isinstance(result, Ragged):
            values = voters.replace(token_advantages=result).token_advantages.values
            values = values.where(voters.response_mask.values, 0)
        else:
            values = voters.replace(advantage=result).advantage
        if not values.isfinite().all():
            raise ValueError("some are not finite")
    except (TypeError, ValueError, RuntimeError) as error:
        spec = config.algorithm.estimator
        raise InputError(f"algorithm.estimator: {spec} returned bad advantages: {error}") from None
    if not isinstance(result, Ragged):
        return {"advantage": advantage.masked_scatter(batch.votes, values)}
    mask = batch.response_mask
    tokens = values.new_zeros(len(mask.values)).masked_scatter_(mask.spread(batch.votes), values)
    return {"token_advantages": mask.like(tokens)}
