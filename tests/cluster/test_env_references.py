"""A reference among the variables is resolved from the node's environment, not from the controller's."""

import importlib
import os
from contextlib import ExitStack

import pytest

from megarl.cluster.nodes import Nodes
from megarl.cluster.placement import Placement, Slot
from megarl.config import load_config
from megarl.errors import InputError

pytestmark = pytest.mark.workers

SLOTS = [Slot(0, 0)]


@pytest.fixture
def start(ray, tmp_path):
    def start(*overrides):
        nodes = Nodes(load_config(None, overrides), Placement(1, 0, {"actor": SLOTS}, []), tmp_path)
        stack.callback(nodes.stop)
        nodes.start()
        return nodes

    with ExitStack() as stack:
        yield start


def test_a_worker_gets_the_values_of_its_node(start, monkeypatch):
    on_the_node = os.environ["PATH"]
    monkeypatch.setenv("PATH", f"{on_the_node}:/only/on/the/controller")
    references = {
        "cluster.env.A": "PATH",
        "cluster.env.PATH": "PATH",
        "actor.env.B": "Z",
        "critic.env.C": "UNSET",
    }
    nodes = start("cluster.env.Z=literal", *(f"{key}=${{oc.env:{name}}}" for key, name in references.items()))
    workers = nodes.start_workers("actor", SLOTS, uses_devices=True)
    workers.wait([workers.build(0, importlib.import_module, "os")])
    seen = {name: workers.call_one(0, os.getenv, name) for name in ("A", "PATH", "B")}
    assert seen == {"A": on_the_node, "PATH": on_the_node, "B": "literal"}
    with pytest.raises(InputError, match=r"critic\.env\.C: the environment variable UNSET is not set on"):
        nodes.start_workers("critic", SLOTS, uses_devices=True)


def test_a_variable_that_a_node_lacks_is_refused(start, monkeypatch):
    monkeypatch.setenv("ONLY_ON_THE_CONTROLLER", "1")
    with pytest.raises(InputError, match=r"cluster\.env\.A: the environment variable ONLY_ON_THE_CONTROLLER"):
        start("cluster.env.A=${oc.env:ONLY_ON_THE_CONTROLLER}")
