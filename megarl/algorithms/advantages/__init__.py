"""From rewards to advantages: runs the chosen estimator, and gives masked rows an advantage of 0.

An estimator sees one row for each episode, so an episode of several rows counts once in its baseline.
"""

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


def add_advantages(batch: Batch, config: Config, scale: float = 1.0) -> Batch:
    """Adds `advantage` to a masked batch, or `token_advantages` and, under gae, `returns`."""
    batch = batch.without("advantage", "token_advantages", "returns")
    episodes = EpisodeIndex(batch)
    results = _estimate(join_episodes(batch), config)
    if "advantage" in results:
        return batch.replace(advantage=results["advantage"][episodes.of_row] * scale)
    results["token_advantages"].values.mul_(scale)
    lengths = batch.response_ids.lengths
    return batch.replace(**{name: episodes.split(tokens, lengths) for name, tokens in results.items()})


def load_estimator(config: Config) -> Callable[..., Any]:
    return load_plugin("algorithm.estimator", config.algorithm.estimator, {**_PER_ROW, **_PER_TOKEN})


def estimator_reads_tokens(config: Config) -> bool:
    """Whether the estimator is a built-in one that needs more of a row than its reward and its length."""
    name = config.algorithm.estimator
    return name in _PER_TOKEN or (name in _PER_ROW and config.algorithm.has_kl_in_reward)


def is_group_estimator(config: Config) -> bool:
    """Whether a group's advantages depend on that group alone. GDPO normalises over the whole batch."""
    return config.algorithm.estimator in ("grpo", "dr_grpo", "rloo")


def _estimate(batch: Batch, config: Config) -> dict[str, Any]:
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


def _run_plugin(estimator: Callable[..., Any], batch: Batch, config: Config) -> dict[str, Any]:
    """A user's estimator is given only the rows that count in a baseline, so it cannot let in another."""
    advantage = torch.zeros_like(batch.reward)
    if not batch.votes.any():
        return {"advantage": advantage}
    counted = batch.replace(reward=shaped_reward(batch, config)).select(batch.votes)
    result = estimator(counted, config)
    try:
        if isinstance(result, Ragged):
            values = counted.replace(token_advantages=result).token_advantages.values
            values = values.where(counted.response_mask.values, 0)
        else:
            values = counted.replace(advantage=result).advantage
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
