"""The settings that an objective cannot train with. `replay` needs none of this, so loading does not ask."""

from urllib.parse import urlsplit

from megarl.config.schema import Config
from megarl.errors import InputError


def check_objective(config: Config) -> None:
    if config.is_supervised and config.actor.replay_experts and not config.rollout.from_file:
        raise InputError("actor.replay_experts: under sft, no engine chooses experts")
    if config.is_distilling:
        _check_teacher(config)
        if not config.uses_reward and not config.rollout.from_file:
            _check_without_reward(config)


def _check_teacher(config: Config) -> None:
    if not config.algorithm.teacher:
        raise InputError("algorithm.teacher: distill needs a model's path, or the URL of an SGLang server")
    if not config.teacher_url:
        return
    if "@" in urlsplit(config.teacher_url).netloc or "?" in config.teacher_url:
        raise InputError(
            "algorithm.teacher: the URL takes no user, password or query; put a key in MEGARL_ENGINE_KEY"
        )
    if config.rollout.temperature != 1:
        raise InputError(
            "rollout.temperature: an SGLang server scores given tokens only at a temperature of 1; "
            "sample at 1, or give algorithm.teacher as a model's path"
        )
    given = [url.rstrip("/").rpartition("://")[2] for url in config.rollout.urls]
    if config.teacher_url.partition("://")[2] in given:
        raise InputError("algorithm.teacher: is one of rollout.urls, whose weights the run would replace")


def _check_without_reward(config: Config) -> None:
    cure = "set reward.function too"
    if config.algorithm.dynamic_sampling:
        raise InputError(f"algorithm.dynamic_sampling: without a reward it would drop every group; {cure}")
    if config.uses_critic:
        raise InputError(f"algorithm.estimator: without a reward, gae's critic has nothing to learn; {cure}")
