import pytest

from tests.support.workers import layout_keys

pytestmark = pytest.mark.workers


def test_a_rank_that_starts_again_keeps_no_process_group(ranks, model_folder, batch):
    ranks.pool().call("reset")
    before = ranks.pool().call("gloo_threads")
    actor = ranks.start(model_folder("qwen3_moe"), *layout_keys("dp=2 ep=2 overlap_grad_reduce=true"))
    actor.update(batch, 1)
    assert ranks.pool().call("gloo_threads")[0] > before[0]
    ranks.pool().call("reset")
    assert ranks.pool().call("gloo_threads") == before
