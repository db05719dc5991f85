"""GLM-5 and GLM-5.2. In GLM-5.2, most layers have no indexer, and share the selection of an earlier one."""

from typing import Any

from megarl.models.families.deepseek_v32 import DeepseekV32
from megarl.models.hf_config import transformers_config


class GlmMoeDsa(DeepseekV32):
    interleaved_indexer = True
    only = DeepseekV32.only | {"indexer_rope_interleave": (True,)}

    def indexer_types(self, config: Any) -> list[str]:
        types = list(config.indexer_types)
        if len(types) != config.num_hidden_layers or types[0] != "full" or set(types) - {"full", "shared"}:
            raise ValueError(
                "indexer_types must say 'full' or 'shared' for each layer, and begin with 'full'"
            )
        return types

    def shrink(self, config_json: dict[str, Any]) -> dict[str, Any]:
        shrunk = super().shrink(config_json)
        if "shared" in transformers_config(config_json, self).indexer_types:
            # Twice the layers, since each pipeline stage must begin with an indexer.
            types = ["full", "shared"] * shrunk["num_hidden_layers"]
            shrunk |= {"num_hidden_layers": len(types), "indexer_types": types}
        return shrunk
