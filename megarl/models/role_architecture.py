"""Decides which of a run's models hold the MTP layer, which the others leave in the files."""

from megarl.algorithms.roles import uses_engines
from megarl.config import Config
from megarl.errors import InputError
from megarl.models.architecture import Architecture


def mtp_key(config: Config) -> str | None:
    """Returns the key that makes the actor hold the layer, to send it to the engines or to train it."""
    if config.rollout.speculation == "mtp" and uses_engines(config):
        return "rollout.speculation"
    return "actor.mtp_coef" if config.actor.mtp_coef else None


def role_architecture(config: Config, role: str, model: Architecture) -> Architecture:
    key = mtp_key(config)
    return _with_mtp(model, key) if key and role == "actor" else model


def engine_architecture(config: Config, model: Architecture) -> Architecture:
    if config.rollout.speculation == "none":
        return model
    if model.published_mtp and (reason := model.published_mtp.why_no_drafts):
        raise InputError(f"rollout.speculation: {reason}; actor.mtp_coef alone still trains the MTP layer")
    return _with_mtp(model, "rollout.speculation")


def _with_mtp(model: Architecture, key: str) -> Architecture:
    if model.published_mtp is None:
        raise InputError(
            f"{key}: needs a model with one multi-token prediction (MTP) layer, as in DeepSeek-V3, GLM-4.5 "
            "and Qwen3.5; this model's config.json describes none that megarl supports"
        )
    return model.with_mtp
