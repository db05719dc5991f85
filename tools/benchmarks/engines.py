"""Launches real engines without a run, for benchmarks and tests. Ray must have been started."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from megarl.cluster.nodes import Nodes
from megarl.cluster.placement import place
from megarl.config import Config
from megarl.engines.engine_group import EngineGroup


@contextmanager
def running_engines(config: Config, logs: Path, *, for_training: bool = False) -> Iterator[EngineGroup]:
    """Those for training start empty, unless they are to take adapters."""
    start_empty = for_training and not config.actor.lora_rank
    with ExitStack() as stack:
        nodes = Nodes(config, place(config, 0, train=for_training), logs, engines_start_empty=start_empty)
        stack.callback(nodes.stop)
        nodes.start()
        engines = EngineGroup(config, nodes, first_step=0)
        stack.callback(engines.stop)
        engines.wait_until_ready()
        yield engines
