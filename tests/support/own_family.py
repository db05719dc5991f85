"""Families as a user would write them, for `model.family`."""

from dataclasses import dataclass, replace

from megarl.models.architecture import Architecture
from megarl.models.family import Family
from megarl.models.parts.attention import Attention, read_core
from megarl.models.parts.mlp import Mlp


class Ernie(Family):
    """ERNIE 4.5's dense models: Llama, but RoPE pairs neighbours."""

    only = Family.only | {"use_bias": (False,)}

    def describe(self, config):
        core = read_core(config)
        core = replace(core, rope=replace(core.rope, interleaved=True))
        layer = (Attention(core), Mlp(config.intermediate_size))
        return Architecture.of(config, [layer] * config.num_hidden_layers)


@dataclass(frozen=True)
class InOrder(Attention):
    def limits(self):
        return {"share_prompts": "it has a state", "cp": "it reads a row in order"}


class Limited(Family):
    def describe(self, config):
        layer = (InOrder(read_core(config)), Mlp(config.intermediate_size))
        return Architecture.of(config, [layer] * config.num_hidden_layers)
