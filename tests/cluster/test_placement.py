import pytest

from megarl.cluster.placement import Slot, order_by_address, place
from megarl.config import load_config
from megarl.config.loading import dump_config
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


def test_colocated_engines_get_the_actors_slots():
    placement = placed("cluster.colocate=true actor.tp=4 rollout.tp=2 rollout.engines=4")
    assert [slot for slots in placement.engines for slot in slots] == placement.trainers["actor"]


@pytest.mark.parametrize("recipe", ["qwen3-8b", "qwen3.5-35b-a3b", "gpt-oss-120b", "deepseek-v3"])
def test_a_colocated_recipe_fills_any_number_of_nodes_with_engines(recipe):
    nodes = 2 * load_config(f"cluster/{recipe}-grpo").cluster.nodes
    config = load_config(f"cluster/{recipe}-grpo", ["cluster.address=auto", f"cluster.nodes={nodes}"])
    everywhere = [Slot(node, index) for node in range(nodes) for index in range(8)]
    for train in (True, False):
        assert [slot for slots in place(config, 8, train=train).engines for slot in slots] == everywhere


@pytest.mark.parametrize(
    ("settings", "gpus", "engines"),
    [
        ("cluster.colocate=true rollout.engines=3", 8, 3),
        ("cluster.colocate=true algorithm.estimator=gae rollout.tp=2", 8, 2),  # the critic has four GPUs
        ("cluster.colocate=true actor.dp=2", 0, 1),
        ("", 8, 1),
    ],
)
def test_how_many_engines_there_are(settings, gpus, engines):
    assert len(placed(settings, gpus).engines) == engines


def test_a_stored_config_keeps_its_engines(tmp_path):
    """Earlier releases stored their default of 1, like every other value."""
    stored = dump_config(load_config(None, ["cluster.colocate=true"]))
    for value, engines in (("null", 8), ("1", 1)):
        (tmp_path / "config.yaml").write_text(stored.replace("engines: null", f"engines: {value}"))
        assert len(place(load_config(tmp_path / "config.yaml"), 8).engines) == engines


def test_nodes_are_numbered_in_the_order_of_their_addresses():
    assert order_by_address(["10.0.1.2", "10.0.0.10", "10.0.0.9", "10.0.0.200"], [8] * 4) == [2, 1, 3, 0]
    assert order_by_address(["node10", "node9"], [8, 8]) == [1, 0]
    # The last node needs four GPUs, and only the host that holds four can take it.
    assert order_by_address(["10.0.0.3", "10.0.0.2", "10.0.0.1"], [8, 8, 4]) == [1, 0, 2]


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
        ("cluster.colocate=true actor.dp=2 rollout.tp=4", "engines need 4 GPUs, and the actor has 2"),
    ],
)
def test_layouts_that_do_not_fit_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        placed(settings)
