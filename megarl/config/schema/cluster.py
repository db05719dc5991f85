"""The section `cluster`: the machines that a run uses, and how it recovers from their failures."""

from typing import Annotated

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from megarl.config.schema.section import EnvVariables, Resume, Section, Text


class ClusterConfig(Section):
    address: Annotated[Text | None, Resume.FREE] = None
    """The Ray cluster to join, as `auto` or `host:port`. If unset, a private Ray starts on this host."""
    nodes: Annotated[PositiveInt, Resume.FREE] = 1
    """The number of nodes that the run uses."""
    gpus_per_node: Annotated[NonNegativeInt | None, Resume.FREE] = None
    """The number of GPUs used on each node. If unset, all are. With 0, the run uses CPUs."""
    gpu_memory_gb: Annotated[PositiveFloat | None, Resume.FREE] = None
    """Each GPU's memory, in GiB. If unset, `megarl plan` assumes 80, and `megarl train` asks this host's
    GPUs."""
    host_memory_gb: Annotated[PositiveFloat | None, Resume.FREE] = None
    """Each node's CPU memory, in GiB. If unset, `megarl plan` shows how much a node needs, but does not check
    it."""
    check_memory: Annotated[bool, Resume.FREE] = True
    """Refuse to train with a layout that `megarl plan` does not expect to fit in memory."""
    colocate: Annotated[bool, Resume.FREE] = False
    """Run the engines on the actor's GPUs. The two take turns in GPU memory."""
    env: EnvVariables = {}
    """Environment variables for every worker and engine."""
    timeout: Annotated[PositiveFloat, Resume.FREE] = 3600
    """The seconds that a worker or engine may take to start, or to finish one phase of a step."""
    engine_timeout: Annotated[PositiveFloat, Resume.FREE] = 300
    """An engine is replaced if it answers no health check for this many seconds."""
    max_restarts: Annotated[NonNegativeInt, Resume.FREE] = 3
    """How many times a run restarts after losing a worker, and how many times in a row it replaces
    engines."""
