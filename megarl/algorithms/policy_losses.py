"""The policy losses. Each gives a loss for every token, and says which tokens it clipped."""

import re
import reprlib
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from megarl.algorithms.kl import MAX_LOG_RATIO
from megarl.algorithms.trained_tokens import TrainedTokens, mean_over_rows
from megarl.config import Config
from megarl.errors import InputError, LossError
from megarl.utils.plugins import call_error, load_plugin, signature_of

_RESERVED_METRICS = re.compile(
    r"loss|grad_norm|lr|entropy|clip_fraction|mfu|(approx_|teacher_)?kl|(optimizer|non_finite)_steps"
    r"|importance_(weight|masked_fraction)|tokens_(computed|saved|per_second)|peak_memory_(gb|rank)"
)


@dataclass(frozen=True)
class PolicyTokens:
    """The trained tokens of a micro-batch: flat tensors of one length, on one device, in row order."""

    logprobs: Tensor  # with gradient
    entropy: Tensor  # with gradient
    old_logprobs: Tensor
    advantages: Tensor
    _tokens: TrainedTokens

    @cached_property
    def row(self) -> Tensor:
        """Which row of the micro-batch each token is from."""
        return self._tokens.row.to(self.logprobs.device)

    @cached_property
    def engine_logprobs(self) -> Tensor:
        """Where the engine gave none, as for an EOS in place of a stop string, this is the old log-prob."""
        logprobs = self._tokens.per_token(self._tokens.batch.logprobs)
        return logprobs.where(~logprobs.isnan(), self.old_logprobs)

    @cached_property
    def ref_logprobs(self) -> Tensor:
        if "ref_logprobs" not in self._tokens.batch:
            raise ValueError("ref_logprobs needs a reference model; set algorithm.reference or kl_coef")
        return self._tokens.per_token(self._tokens.batch.ref_logprobs)

    def row_mean(self, values: Tensor) -> Tensor:
        """Gives each token the mean of `values` over its row's response."""
        return mean_over_rows(values, self.row)

    def log(self, name: str, values: Tensor) -> None:
        """Reports the mean of these per-token values as the metric `actor/NAME`."""
        if _RESERVED_METRICS.fullmatch(name):
            raise ValueError(f"actor/{name} is one of megarl's own metrics; log another name")
        if not _is_per_token(values, self):
            raise ValueError(f"log({name!r}, ...) takes one value for each token")
        self._tokens.log(name, values)


def clipped(tokens: PolicyTokens, config: Config) -> tuple[Tensor, Tensor]:
    """PPO's clipped surrogate, which GRPO and DAPO use too."""
    return _surrogate(_ratio(tokens.logprobs - tokens.old_logprobs), tokens.advantages, config)


def gspo(tokens: PolicyTokens, config: Config) -> tuple[Tensor, Tensor]:
    """GSPO clips one ratio for the whole response: the geometric mean of its tokens' ratios."""
    # Each token has that ratio's value but its own gradient, so that per-token advantages work too.
    logprobs = tokens.logprobs.detach()
    log_ratio = tokens.row_mean(logprobs - tokens.old_logprobs) + (tokens.logprobs - logprobs)
    return _surrogate(_ratio(log_ratio), tokens.advantages, config)


def cispo(tokens: PolicyTokens, config: Config) -> tuple[Tensor, Tensor]:
    """CISPO clips the importance weight, not the update, so every token keeps a gradient."""
    ratio = _ratio(tokens.logprobs.detach() - tokens.old_logprobs)
    weight = ratio.clamp(1 - config.algorithm.clip_low, 1 + config.algorithm.clip_high)
    return -weight * tokens.advantages * tokens.logprobs, weight != ratio


POLICY_LOSSES = {"clipped": clipped, "gspo": gspo, "cispo": cispo}


def load_policy_loss(config: Config) -> Callable[..., Any]:
    """Raises an InputError if the loss cannot be loaded, or called with `algorithm.loss_kwargs`."""
    name, kwargs = config.algorithm.loss, config.algorithm.loss_kwargs
    loss = load_plugin("algorithm.loss", name, POLICY_LOSSES)
    if error := call_error(signature_of("algorithm.loss", loss), "tokens", "config", **kwargs):
        raise InputError(
            f"algorithm.loss: {name} is called with (tokens, config) and algorithm.loss_kwargs: {error}"
        )
    return loss


def policy_loss(tokens: PolicyTokens, config: Config) -> tuple[Tensor, Tensor]:
    """Calls the loss that `algorithm.loss` names. A user's own need not say which tokens it clipped."""
    name = config.algorithm.loss
    if name in POLICY_LOSSES:
        return POLICY_LOSSES[name](tokens, config)
    try:
        result = load_policy_loss(config)(tokens, config, **config.algorithm.loss_kwargs)
    except (Exception, SystemExit) as error:
        traceback.print_exc()  # into the rank's log
        raise LossError(f"algorithm.loss: {name} failed: {type(error).__name__}: {error}") from error
    is_pair = isinstance(result, tuple) and len(result) == 2
    losses, clipped = result if is_pair else (result, torch.zeros_like(tokens.advantages))
    if problem := _find_problem(tokens, losses, clipped):
        raise LossError(f"algorithm.loss: {name} {problem}")
    return losses, clipped


def _find_problem(tokens: PolicyTokens, losses: Any, clipped: Any) -> str | None:
    if not _is_per_token(losses, tokens):
        got = f"the shape {list(losses.shape)}" if isinstance(losses, Tensor) else reprlib.repr(losses)
        return f"must return one loss for each token, but returned {got} for {len(tokens.logprobs)} tokens"
    if not _is_per_token(clipped, tokens):
        return "must return one bool for each token beside the losses, or only the losses"
    if tokens.logprobs.requires_grad and not losses.requires_grad:
        return "returned losses without a gradient; compute them from tokens.logprobs"
    # Inputs that are not finite are the model's fault, and such a step is only skipped.
    inputs = tokens.logprobs + tokens.entropy + tokens.old_logprobs + tokens.advantages
    if inputs.isfinite().all() and not losses.isfinite().all():
        return "returned NaN or infinity for finite log-probs and advantages"
    return None


def _is_per_token(value: Any, tokens: PolicyTokens) -> bool:
    logprobs = tokens.logprobs
    return isinstance(value, Tensor) and (value.shape, value.device) == (logprobs.shape, logprobs.device)


def _ratio(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()


def _surrogate(ratio: Tensor, advantages: Tensor, config: Config) -> tuple[Tensor, Tensor]:
    """PPO's pessimistic bound, written as a clamp on the side where the ratio would gain."""
    algorithm = config.algorithm
    bounded = torch.where(
        advantages > 0,
        ratio.clamp(max=1 + algorithm.clip_high),
        ratio.clamp(1 - algorithm.clip_low, algorithm.dual_clip),
    )
    return -advantages * bounded, (bounded != ratio) & (advantages != 0)
