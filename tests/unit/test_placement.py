import pytest

from megarl.cluster.placement import Slot, place
from megarl.config import load_config
from megarl.errors import InputError


def placed(settings, gpus=8):
    return place(load_config(None, ["cluster.address=auto", *settings.split()]), gpus)


def test_data_parallelism_takes_what_the_engines_leave():
    placement = placed("cluster.nodes=8 actor.tp=4 actor.pp=4 rollout.engines=4 rollout.tp=8")
    assert len(placement.trainers["actor"]) == 32
    assert [{slot.node for slot in slots} for slots in placement.engines] == [{4}, {5}, {6}, {7}]


def test_a_tensor_parallel_group_stays_on_one_node_or_fills_whole_ones():
    placement = placed(
        "cluster.nodes=4 actor.dp=6 algorithm.estimator=gae critic.tp=4 critic.dp=1 rollout.tp=16"
    )
    assert placement.trainers["critic"] == [Slot(1, index) for index in range(4)]
    assert placement.engines == [[Slot(node, index) for node in (2, 3) for index in range(8)]]
    assert [placement.gpus_on(node) for node in range(4)] == [6, 4, 8, 8]


def test_colocated_engines_lie_over_the_actor():
    placement = placed("cluster.colocate=true actor.tp=4 rollout.tp=2 rollout.engines=4")
    assert [slot for slots in placement.engines for slot in slots] == placement.trainers["actor"]


def test_cpus_take_any_layout_with_one_replica():
    placement = placed("cluster.nodes=2 actor.pp=3", gpus=0)
    assert [slot.node for slot in placement.trainers["actor"] + placement.engines[0]] == [0, 0, 1, 1]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("actor.tp=8", r"needs 9 GPUs \(actor 8, engines 1\); cluster.colocate"),
        ("cluster.nodes=4 actor.tp=16", "actor.tp: 16 is more than the 8 GPUs of a node"),
        ("cluster.nodes=4 actor.tp=3", "actor.tp: 3 does not fit evenly"),
        ("actor.dp=3 actor.ep=2", "actor.ep x actor.etp is 2, which does not divide the 3 ranks"),
        ("cluster.colocate=true actor.dp=2 rollout.tp=4", "they need 4 GPUs, and the actor has 2"),
    ],
)
def test_layouts_that_do_not_fit_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        placed(settings)
