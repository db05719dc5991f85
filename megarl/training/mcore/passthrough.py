"""Checks `actor.megatron` and `critic.megatron` against the fields of Megatron's configs."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any, Literal, get_args, get_origin

import torch
from megatron.core.distributed import DistributedDataParallelConfig
from megatron.core.optimizer import OptimizerConfig
from megatron.core.transformer import TransformerConfig

from megarl.config.other_trainers import advice_for
from megarl.errors import InputError, suggest

CONFIG_CLASSES = (TransformerConfig, OptimizerConfig, DistributedDataParallelConfig)
_FIELD_TYPES = {field.name: field.type for kind in CONFIG_CLASSES for field in dataclasses.fields(kind)}
# These change the optimizer step, or keep weights and moments where sync and checkpoints do not look.
_UNSUPPORTED = {
    "fp8_param",
    "fp8_param_gather",
    "grad_norm_skip_threshold",
    "main_grads_dtype",
    "optimizer",
    "overlap_param_gather_with_optimizer_step",
    "store_param_remainders",
    "use_layer_wise_distributed_optimizer",
    "use_megatron_fsdp",
}
# Megatron's fields that have a megarl key instead, because the memory plan depends on them.
_MEGARL_KEYS = {"optimizer_cpu_offload": "cpu_adam", "overlap_param_gather": "overlap_param_gather"}
_STATE_DTYPES = {
    **dict.fromkeys(("fp32", "float32"), torch.float32),
    **dict.fromkeys(("bf16", "bfloat16"), torch.bfloat16),
    **dict.fromkeys(("fp16", "float16"), torch.float16),
}


def read_passthrough(role: str, given: Mapping[str, Any], fixed: Collection[str]) -> dict[str, Any]:
    """Checks and converts the user's Megatron fields. `fixed` names the fields that megarl sets itself."""
    fields = {}
    for key, value in given.items():
        where = f"{role}.megatron.{key}"
        if key not in _FIELD_TYPES:
            advice = advice_for(f"actor.megatron.{key}")
            hint = f"; {advice}" if advice else suggest(key, _FIELD_TYPES)
            raise InputError(f"{where}: unknown key{hint}")
        if key in _MEGARL_KEYS:
            raise InputError(f"{where}: set {role}.{_MEGARL_KEYS[key]} instead")
        if key in _UNSUPPORTED:
            raise InputError(f"{where}: is not supported by megarl; remove it")
        if key in fixed:
            raise InputError(f"{where}: follows from the model or from megarl's own keys; remove it")
        fields[key] = _read_value(where, value, _FIELD_TYPES[key])
    return fields


def _read_value(where: str, value: Any, field_type: Any) -> Any:
    """Checks a value's type, since Megatron does not, and would take the string "false" for true."""
    if where.endswith((".exp_avg_dtype", ".exp_avg_sq_dtype", ".main_params_dtype")):
        if str(value) not in _STATE_DTYPES:
            raise InputError(f"{where}: must be fp32, bf16 or fp16, not {value!r}")
        return _STATE_DTYPES[value]
    if value is None:
        return None
    if get_origin(field_type) is Literal and value not in get_args(field_type):
        raise InputError(
            f"{where}: must be one of {', '.join(map(str, get_args(field_type)))}, not {value!r}"
        )
    types = set(get_args(field_type) or [field_type]) - {type(None)}
    if types == {bool} and value not in (True, False):
        raise InputError(f"{where}: must be true or false, not {value!r}")
    if get_origin(field_type) is not list and types <= {int, float} and type(value) not in (int, float):
        raise InputError(f"{where}: must be a number, not {value!r}")
    return value
