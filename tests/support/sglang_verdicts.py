"""`python -m tests.support.sglang_verdicts IN OUT`: what SGLang makes of launches meant for GPUs.

Its parsing, resolution and checks are real. They are told which GPU there is, instead of asking it.
"""

import json
import os
import sys
import traceback
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

from sglang.srt.arg_groups import memory_hook, serving_hook
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.entrypoints.engine import _set_envs_and_config
from sglang.srt.model_executor import cuda_graph_config
from sglang.srt.runtime_context import override_platform
from sglang.srt.server_args import prepare_server_args
from torch_memory_saver.entrypoint import _sanity_checks

GPUS = {
    "H100": (80, {"is_sm90": True, "is_hopper_with_cuda_12_3": True, "device_capability": (9, 0)}),
    "B200": (
        180,
        {"is_sm100": True, "is_sm100_or_sm110": True, "is_blackwell": True, "device_capability": (10, 0)},
    ),
}


def verdict(gpu, args, env):
    gib, facts = GPUS[gpu]
    major, _ = facts["device_capability"]
    with ExitStack() as stack:
        for context in (
            mock.patch.dict(os.environ, env),
            override_platform(
                is_cuda=True, has_flashinfer=True, has_amx=False, device_sm=10 * major, **facts
            ),
            mock.patch("torch.cuda.get_device_capability", return_value=facts["device_capability"]),
            mock.patch.object(serving_hook, "get_device", return_value="cuda"),
            mock.patch.object(memory_hook, "get_device_memory_capacity", return_value=gib * 1024),
            mock.patch.object(cuda_graph_config, "default_prefill_backend", return_value="breakable"),
        ):
            stack.enter_context(context)
        server = prepare_server_args(args)
        server.resolve_once()
        server.check_server_args()
        _set_envs_and_config(server)
        if server.enable_memory_saver:
            _sanity_checks()
        quantization = ModelConfig.from_server_args(server).quantization
        return {"options": server.resolved_dict(), "quantization": quantization, "env": dict(os.environ)}


def attempt(launch):
    try:
        return verdict(**launch)
    except (Exception, SystemExit):
        return {"error": traceback.format_exc()}


if __name__ == "__main__":
    launches = json.loads(Path(sys.argv[1]).read_text())
    Path(sys.argv[2]).write_text(json.dumps([attempt(launch) for launch in launches], default=str))
