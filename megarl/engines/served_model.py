"""What an engine is told about its model, beyond the folder."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from megarl.config import Config
from megarl.engines.fp8 import QUANTIZATION_CONFIG
from megarl.engines.lora_serving import adapter_options, served_lora
from megarl.engines.options import get_option
from megarl.engines.sharding import Sharding
from megarl.errors import InputError
from megarl.models.adapters import Lora
from megarl.models.architecture import Architecture
from megarl.models.hf_config import apply_overrides, parse_architecture, transformers_config
from megarl.models.parts.attention import AttentionPart
from megarl.models.registry import find_family

# SGLang reads these, which are in DeepSeek's own configs and not in those that transformers writes.
_OF_DEEPSEEK = {"moe_layer_freq": 1, "scoring_func": "sigmoid", "topk_method": "noaux_tc"}
_RECURRENT_REQUESTS_ON_CPU = 64  # each has a state; else those take most of the host's memory
_ADA, _BLACKWELL = (8, 9), (10, 0)  # CUDA compute capabilities


@dataclass(frozen=True)
class ServedModel:
    config: Config
    stated: dict[str, Any]  # the folder's config.json
    synced: bool  # whether the weights come from the actor, and not from the folder

    def options(self, *, on_gpu: bool, capability: tuple[int, int] | None = None) -> dict[str, Any]:
        """SGLang's, for this kind of model, on GPUs of this compute capability if that is known."""
        options = self._on_gpu(capability) if on_gpu else self._on_cpu()
        if self.lora:
            options |= adapter_options(self.lora, on_gpu=on_gpu)
        if fields := _merged(self.changed_fields(), self._fields_for_sglang(on_gpu=on_gpu)):
            options["json_model_override_args"] = fields
        return options

    @cached_property
    def lora(self) -> Lora | None:
        """The adapters that it is served with."""
        return served_lora(self.config, self._model) if self.synced and self.config.actor.lora_rank else None

    def changed_fields(self) -> dict[str, Any]:
        """Of config.json: those in which the actor's model differs from the folder's."""
        # As transformers reads them, so that a field that follows from another changes with it.
        fields = _changes(self._read(self.stated), self._fields) if self.config.model.overrides else {}
        if "rope_parameters" in fields:
            fields = {"rope_scaling": None} | fields  # its other name. Else SGLang keeps the old one's keys
        if self._holds_fp8:
            fields["quantization_config"] = QUANTIZATION_CONFIG
        elif self.synced and self._model.quantization:
            fields["quantization_config"] = None
        return fields

    def _fields_for_sglang(self, *, on_gpu: bool) -> dict[str, Any]:
        """Those that make SGLang read config.json as transformers does."""
        fields: dict[str, Any] = {}
        if (self.stated.get("dtype") or self.stated.get("torch_dtype")) not in (
            None,
            self.config.model.dtype,
        ):
            fields["dtype"] = None  # some layers would take the files' over the one that SGLang is given
        rope = self._fields.get("text_config", self._fields).get("rope_parameters")
        if "kv_lora_rank" in self._fields:
            fields |= _OF_DEEPSEEK
            if not on_gpu and rope["rope_type"] == "default":
                # On a CPU, SGLang's MLA knows only YaRN. With this factor that changes nothing.
                yarn = {"factor": 1.0, "original_max_position_embeddings": self._model.context[0]}
                fields["rope_parameters"] = rope | yarn | {"rope_type": "yarn"}
        text = {}
        if self._is_recurrent:
            # For these SGLang has configs of its own, with other defaults and other places for RoPE's fields.
            text = {name: rope[name] for name in ("rope_theta", "partial_rotary_factor") if name in rope}
            text["rope_parameters"] = rope
        if "text_config" in self._fields:
            return fields | {"language_model_only": True, "text_config": text}
        return fields | text

    def _on_gpu(self, capability: tuple[int, int] | None) -> dict[str, Any]:
        if self._holds_fp8:
            return self._fp8_kernels(capability)
        if self.synced and self._model.quantization:
            return {"quantization": "unquant"}  # on Blackwell it would look into the files
        return {}

    def _fp8_kernels(self, capability: tuple[int, int] | None) -> dict[str, Any]:
        """Those that keep FP8 weights and their scales as a sync sends them.

        Others repack them as the engine starts, and can then load no more: Marlin, which SGLang takes on GPUs
        without FP8 units, and DeepGEMM on Blackwell. On Hopper, DeepGEMM repacks nothing.
        """
        if capability and capability < _ADA:
            raise InputError(
                "rollout.quantization: fp8 needs GPUs of compute capability 8.9 or more, such as H100s. "
                f"On these ({capability[0]}.{capability[1]}) SGLang repacks FP8 weights, and can take no sync"
            )
        if capability and capability < _BLACKWELL:
            return {}
        all_to_all = Sharding.of(self.config).all_to_all
        kernels = {"fp8_gemm_backend": "triton"} | ({} if all_to_all else {"moe_runner_backend": "triton"})
        if capability is None:  # Triton's run anywhere
            return kernels
        users = self.config.rollout.sglang_options
        refused = [(name, get_option(users, name)) for name in ("fp8_gemm_backend", "moe_runner_backend")]
        refused = [(name, value) for name, value in refused if value in ("auto", "deep_gemm")]
        if all_to_all:  # its experts run on DeepGEMM, and not on Triton
            refused.append(("moe_a2a_backend", all_to_all))
        if refused:
            name, value = refused[0]
            raise InputError(
                f"rollout.sglang.{name}: on Blackwell GPUs, {value} repacks FP8 scales as the engine starts, "
                "and can then take no sync; leave it unset, or set rollout.quantization=none"
            )
        return kernels

    def _on_cpu(self) -> dict[str, Any]:
        options: dict[str, Any] = {}
        if any(core.window for core in self._model.cores):
            options["disable_hybrid_swa_memory"] = True  # our attention knows only one kind of cache
        if any(core.sinks for core in self._model.cores):
            # Here SGLang refuses our attention by its name, but falls back on it where there is no AMX.
            options |= {"attention_backend": "intel_amx", "moe_runner_backend": "triton"}
        if self._is_recurrent:
            options |= {"disable_radix_cache": True, "max_running_requests": _RECURRENT_REQUESTS_ON_CPU}
        return options

    @cached_property
    def _model(self) -> Architecture:
        return parse_architecture(self.stated, "model.path: config.json", self.config.model)

    @cached_property
    def _fields(self) -> dict[str, Any]:
        return self._read(apply_overrides(self.stated, self.config.model.overrides))

    @property
    def _holds_fp8(self) -> bool:
        return self.synced and self.config.rollout.quantization == "fp8"

    @property
    def _is_recurrent(self) -> bool:
        return not all(any(isinstance(part, AttentionPart) for part in layer) for layer in self._model.layers)

    def _read(self, stated: dict[str, Any]) -> dict[str, Any]:
        """With all that transformers fills in."""
        family = find_family(stated["model_type"], self.config.model.family)
        return transformers_config(stated, family).to_dict()


def _changes(before: dict[str, Any], after: dict[str, Any]) -> dict[str, Any]:
    changed = {name: value for name, value in after.items() if value != before.get(name)}
    if "text_config" in changed:
        changed["text_config"] = _changes(before["text_config"], after["text_config"])
    return changed


def _merged(first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
    text = first.get("text_config", {}) | second.get("text_config", {})
    return first | second | ({"text_config": text} if text else {})
