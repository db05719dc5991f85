import pytest

from megarl.algorithms.streaming import why_not_streamed
from megarl.config import load_config


@pytest.mark.parametrize(
    ("setting", "reason"),
    [
        ("actor.stream_update=false", "is off"),
        ("cluster.colocate=true", "take turns"),
        ("rollout.max_staleness=1", "run ahead"),
        ("algorithm.estimator=reinforce_pp", "reinforce_pp may look beyond a group"),
        ("mask.rules=mine:rule", "mask.rules"),
        ("actor.epochs=2", "several optimizer steps"),
        ("actor.fp8=true", "overwrites"),
        ("actor.megatron.moe_aux_loss_coeff=0.01", "moe_aux_loss_coeff"),
    ],
)
def test_the_update_is_not_streamed_where_it_could_differ(setting, reason):
    assert reason in why_not_streamed(load_config(None, [setting]))


def test_dapo_with_a_reference_is_streamed():
    settings = ["algorithm={dynamic_sampling: true, kl_coef: 0.1}", "actor.megatron.moe_aux_loss_coeff=0"]
    assert why_not_streamed(load_config(None, settings)) is None
