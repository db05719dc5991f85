"""The SGLang options that depend on the model, above all the overrides of its config.json."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from megarl.config import Config
from megarl.engines import sglang_models, sglang_processors
from megarl.engines.fp8 import QUANTIZATION_CONFIG
from megarl.engines.lora_serving import adapter_options, served_lora
from megarl.engines.options import get_option
from megarl.engines.sharding import Sharding
from megarl.errors import InputError
from megarl.models.adapters import Lora
from megarl.models.architecture import Architecture
from megarl.models.family import Family
from megarl.models.hf_config import apply_overrides, parse_architecture, transformers_config
from megarl.models.parts.attention import AttentionPart
from megarl.models.registry import find_family

# SGLang reads these, which are in DeepSeek's own configs and not in those that transformers writes.
_DEEPSEEK_FIELDS = {"moe_layer_freq": 1, "scoring_func": "sigmoid", "topk_method": "noaux_tc"}
_RECURRENT_REQUESTS_ON_CPU = 64  # without a limit, their states would take most of the host's memory
_PROCESSED_IMAGES_MB = 1024  # of host memory, so that a group's samples and turns share that work
_ADA, _BLACKWELL = (8, 9), (10, 0)  # CUDA compute capabilities
_SUB_CONFIGS = ("text_config", "vision_config")


@dataclass(frozen=True)
class ServedModel:
    config: Config
    hf_config: dict[str, Any]  # the model folder's config.json
    synced: bool  # whether the weights come from the actor, and not from the folder
    has_processor: bool = False  # whether the folder has one for images

    def options(self, *, on_gpu: bool, capability: tuple[int, int] | None = None) -> dict[str, Any]:
        """Returns the model's SGLang options. `capability` is the GPUs' compute capability, if known."""
        options = self._gpu_options(capability) if on_gpu else self._cpu_options()
        if self.lora:
            options |= adapter_options(self.lora, on_gpu=on_gpu)
        if self._architecture.vision:
            options |= self._image_options()
        fields = _merged(self.changed_fields(), self._family.sglang_fields(self._actor_config))
        if fields := _merged(fields, self._fields_for_sglang(on_gpu=on_gpu)):
            options["json_model_override_args"] = fields
        return options

    def env(self) -> dict[str, str]:
        """Returns the model's environment variables for SGLang."""
        env = {}
        if self.hf_config["model_type"] in sglang_models.MODEL_TYPES:
            env["SGLANG_EXTERNAL_MODEL_PACKAGE"] = sglang_models.__name__
        if vision := self._architecture.vision:
            env["SGLANG_EXTERNAL_MM_PROCESSOR_PACKAGE"] = sglang_processors.__name__
            if vision.trained and self.synced:
                # No sync clears this cache of the tower's outputs. The prefix cache still serves a group.
                env["SGLANG_VLM_CACHE_SIZE_MB"] = "0"
        return env

    @cached_property
    def lora(self) -> Lora | None:
        """The adapters that the engines serve, or None if they get whole weights."""
        if not (self.synced and self.config.actor.lora_rank):
            return None
        return served_lora(self.config, self._architecture)

    def changed_fields(self) -> dict[str, Any]:
        """Returns the fields of config.json in which the actor's model differs from the folder's."""
        fields = {}
        if self.config.model.overrides:
            # Compared as transformers reads them, so that a field derived from another changes with it.
            fields = _changes(transformers_config(self.hf_config, self._family).to_dict(), self._actor_fields)
            fields |= self._copied_to_top(fields.get("text_config", {}))
        if "rope_parameters" in fields:
            # Without clearing this older name for the same field, SGLang would keep the old keys.
            fields = {"rope_scaling": None} | fields
        if self._holds_fp8:
            fields["quantization_config"] = QUANTIZATION_CONFIG
        elif self.synced and self._architecture.quantization:
            fields["quantization_config"] = None
        if "quantization_config" in fields and "quantization_config" in self.hf_config.get("text_config", {}):
            fields = _merged(fields, {"text_config": {"quantization_config": fields["quantization_config"]}})
        return fields

    def _fields_for_sglang(self, *, on_gpu: bool) -> dict[str, Any]:
        """Returns the overrides that make SGLang read config.json as transformers does."""
        fields: dict[str, Any] = {}
        file_dtype = self.hf_config.get("dtype") or self.hf_config.get("torch_dtype")
        if file_dtype not in (None, self.config.model.dtype):
            fields["dtype"] = None  # otherwise some layers would prefer it to the dtype that SGLang is given
        text: dict[str, Any] = {}
        actor_text = self._actor_fields.get("text_config", self._actor_fields)
        rope = actor_text.get("rope_parameters")
        if "kv_lora_rank" in actor_text:
            text |= _DEEPSEEK_FIELDS
            if not on_gpu and rope["rope_type"] == "default":
                # On a CPU, SGLang's MLA knows only YaRN. With this factor that changes nothing.
                yarn = {"factor": 1.0, "original_max_position_embeddings": self._architecture.context[0]}
                text["rope_parameters"] = rope | yarn | {"rope_type": "yarn"}
        if self._is_recurrent:
            # For these SGLang has configs of its own, with other defaults and other places for RoPE's fields.
            text |= {name: rope[name] for name in ("rope_theta", "partial_rotary_factor") if name in rope}
            text["rope_parameters"] = rope
        if "text_config" not in self._actor_fields:
            return fields | text
        vision = self._architecture.vision
        if not vision:
            # SGLang then builds no tower, except Gemma 3's or Kimi's, which no sync or request reaches.
            return fields | {"language_model_only": True, "text_config": text}
        if axes := self._architecture.cores[0].rope.axes:
            # Without these keys SGLang would use no M-RoPE, whereas transformers has defaults for them.
            sections = [axes.count(axis) for axis in range(3)]
            text["rope_parameters"] = rope | {"mrope_section": sections, "mrope_interleaved": True}
            if not vision.deepstack:  # SGLang's default is Qwen3-VL's
                fields["vision_config"] = {"deepstack_visual_indexes": []}
        return fields | self._copied_to_top(text) | {"text_config": text}

    def _copied_to_top(self, text: dict[str, Any]) -> dict[str, Any]:
        """SGLang's dense Qwen3-VL reads copies of the text config's fields, made before any override."""
        return text if self.hf_config["model_type"] == "qwen3_vl" else {}

    def _image_options(self) -> dict[str, Any]:
        assert self._architecture.vision
        options: dict[str, Any] = {
            "mm_process_config": {"image": self.config.model.processor},
            # On H100s SGLang would give Qwen3-VL no such cache, and a pool for pixels that are on the GPU.
            "mm_preprocess_cache_size_mb": _PROCESSED_IMAGES_MB,
            "mm_feature_transport": "cpu",
        }
        tower = self._architecture.vision.config.vision_config
        ranks = Sharding.of(self.config).attn_tp
        if hasattr(tower, "num_heads") and (tower.num_heads % ranks or tower.intermediate_size % ranks):
            options["mm_enable_dp_encoder"] = True  # each rank holds all of a tower that cannot be split
        return options

    def _gpu_options(self, capability: tuple[int, int] | None) -> dict[str, Any]:
        if self._holds_fp8:
            return self._fp8_kernels(capability)
        if self.synced and self._architecture.quantization:
            return {"quantization": "unquant"}  # on Blackwell, SGLang would detect it from the files
        return {}

    def _fp8_kernels(self, capability: tuple[int, int] | None) -> dict[str, Any]:
        """Returns the options that select kernels which keep FP8 weights and scales as a sync sends them.

        Other kernels repack them as the engine starts, and cannot load new ones afterwards. Those are Marlin,
        which SGLang uses on GPUs without FP8 units, and DeepGEMM on Blackwell. On Hopper, DeepGEMM repacks
        nothing.
        """
        if capability and capability < _ADA:
            raise InputError(
                "rollout.quantization: fp8 needs GPUs of compute capability 8.9 or more, such as H100s. "
                f"On these ({capability[0]}.{capability[1]}) SGLang repacks FP8 weights, "
                "and cannot load new ones"
            )
        if capability and capability < _BLACKWELL:
            return {}
        all_to_all = Sharding.of(self.config).all_to_all
        kernels = {"fp8_gemm_backend": "triton"} | ({} if all_to_all else {"moe_runner_backend": "triton"})
        if capability is None:  # Triton's kernels run on any GPU
            return kernels
        user_options = self.config.rollout.sglang_options
        refused = [
            (name, get_option(user_options, name)) for name in ("fp8_gemm_backend", "moe_runner_backend")
        ]
        refused = [(name, value) for name, value in refused if value in ("auto", "deep_gemm")]
        if all_to_all:  # its experts run on DeepGEMM, and not on Triton
            refused.append(("moe_a2a_backend", all_to_all))
        if refused:
            name, value = refused[0]
            raise InputError(
                f"rollout.sglang.{name}: on Blackwell GPUs, {value} repacks FP8 scales as the engine starts, "
                "and cannot load new weights; leave it unset, or set rollout.quantization=none"
            )
        return kernels

    def _cpu_options(self) -> dict[str, Any]:
        options: dict[str, Any] = {}
        cores = self._architecture.cores
        is_gemma4 = self.hf_config["model_type"] == "gemma4"
        if any(core.window for core in cores) and not is_gemma4:
            options["disable_hybrid_swa_memory"] = True  # one KV cache will do if all heads have one size
        if any(core.sinks for core in cores) or is_gemma4:
            # For such a model SGLang refuses `torch_native`, but accepts this other name of `CpuAttention`.
            options |= {"attention_backend": "intel_amx", "moe_runner_backend": "triton"}
        if self._is_recurrent:
            options |= {"disable_radix_cache": True, "max_running_requests": _RECURRENT_REQUESTS_ON_CPU}
        return options

    @cached_property
    def _architecture(self) -> Architecture:
        model = parse_architecture(self.hf_config, "model.path: config.json", self.config.model)
        return model if self.has_processor else replace(model, vision=None)

    @cached_property
    def _family(self) -> Family:
        return find_family(self.hf_config["model_type"], self.config.model.family)

    @cached_property
    def _actor_config(self) -> Any:
        return transformers_config(apply_overrides(self.hf_config, self.config.model.overrides), self._family)

    @cached_property
    def _actor_fields(self) -> dict[str, Any]:
        """The actor's config.json, with all the fields that transformers fills in."""
        return self._actor_config.to_dict()

    @property
    def _holds_fp8(self) -> bool:
        return self.synced and self.config.rollout.quantization == "fp8"

    @property
    def _is_recurrent(self) -> bool:
        return not all(
            any(isinstance(part, AttentionPart) for part in layer) for layer in self._architecture.layers
        )


def _changes(before: dict[str, Any], after: dict[str, Any]) -> dict[str, Any]:
    changed = {name: value for name, value in after.items() if value != before.get(name)}
    for name in changed.keys() & _SUB_CONFIGS:
        changed[name] = _changes(before[name], after[name])
    return changed


def _merged(first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
    """Merges two sets of overrides, and the configs inside them too."""
    inner = {name: first.get(name, {}) | second.get(name, {}) for name in _SUB_CONFIGS}
    return first | second | {name: fields for name, fields in inner.items() if fields}
