"""Checks the user's SGLang options, `rollout.sglang`, and writes options as command-line arguments.

The check uses SGLang's own parser, in a subprocess: `python -m megarl.engines.options` reads options as JSON
from its standard input, and prints what is wrong with them.
"""

import argparse
import functools
import json
import subprocess
import sys
from typing import Any

from megarl.config import Config
from megarl.engines.launcher import KEY_VARIABLE
from megarl.errors import InputError, RunError, suggest
from megarl.utils.fast_imports import speed_up_imports

# The options that megarl sets itself, under all of their names, and what it derives each from.
_RESERVED = {
    "model_path": "model.path",
    "dtype": "model.dtype",
    "json_model_override_args": "model.overrides, which the trainer follows too",
    "mm_process_config": "model.processor, which the trainer follows too",
    **dict.fromkeys(("tp_size", "tensor_parallel_size"), "rollout.tp"),
    **dict.fromkeys(("dp_size", "data_parallel_size"), "rollout.engines"),
    **dict.fromkeys(("pp_size", "pipeline_parallel_size"), "rollout.tp, which is all of an engine's GPUs"),
    **dict.fromkeys(("api_key", "admin_api_key"), f"the environment variable {KEY_VARIABLE}"),
    **dict.fromkeys(("host", "port", "nnodes", "node_rank", "dist_init_addr"), "the placement"),
    **dict.fromkeys(("nccl_init_addr", "base_gpu_id", "gpu_id_step", "use_ray"), "the placement"),
    "config": "rollout.sglang, which takes that file's options",
}
# A user may give a reserved option these values, which are the ones that it has anyway.
_ALLOWED_VALUES = {
    **dict.fromkeys(("dp_size", "data_parallel_size", "pp_size", "pipeline_parallel_size", "gpu_id_step"), 1),
    "use_ray": False,
}
# The switches that SGLang may turn on by itself. Each has a `--no-` form; any other is off if left out.
NEGATABLE = frozenset(
    {
        "dcp_replicate_q_proj",
        "dllm_fdfo",
        "enable_decoder_swa_bounded_replay",
        "enable_dsa_fused_indexer",
        "enable_fused_qk_norm_rope",
        "enable_tf32_matmul",
        "enable_tp_lm_head_all_to_all",
        "experts_shared_outer_loras",
        "lora_strict_loading",
        "mm_enable_dp_encoder",
        "ple_offload_embedding",
        "speculative_enable_w4a4_mxfp4_megamoe",
    }
)


def user_options(config: Config) -> dict[str, Any]:
    """Returns `rollout.sglang`, spelt with underscores. Refuses the options that megarl sets itself."""
    options = config.rollout.sglang_options
    for key, value in options.items():
        for name, source in _RESERVED.items():
            is_allowed = name in _ALLOWED_VALUES and value in (None, _ALLOWED_VALUES[name])
            # SGLang accepts abbreviated option names, such as `dp`.
            if name.startswith(key) and not is_allowed:
                raise InputError(f"rollout.sglang.{key}: follows from {source}; remove this option")
    return options


def get_option(options: dict[str, Any], *names: str) -> Any:
    """Returns the value that SGLang would use for the option with these names, or None.

    As on its command line, a name may be abbreviated, and the last value wins.
    """
    values = [value for key, value in options.items() if any(name.startswith(key) for name in names)]
    return values[-1] if values else None


def as_arguments(options: dict[str, Any]) -> list[str]:
    args = []
    for key, value in options.items():
        name = key.replace("_", "-")
        if value is True:
            args.append(f"--{name}")
        elif value is False:
            if key in NEGATABLE:
                args.append(f"--no-{name}")
        elif isinstance(value, list):
            args += [f"--{name}", *map(str, value)]
        elif value is not None:
            args.append(f"--{name}={json.dumps(value) if isinstance(value, dict) else value}")
    return args


def check_options(config: Config) -> None:
    """Refuses the keys and values that SGLang's parser would. Without options, SGLang is not imported."""
    options = user_options(config)
    if options and (problem := _ask_sglang(json.dumps(options))):
        raise InputError(problem)


@functools.cache
def _ask_sglang(options: str) -> str:
    # In a process of its own, as the import changes the logging and the environment, and may open a GPU.
    result = subprocess.run([sys.executable, "-m", __name__], input=options, capture_output=True, text=True)
    if result.returncode:
        raise RunError(f"rollout.sglang: SGLang's parser does not load:\n{result.stderr[-2000:]}")
    return json.loads(result.stdout.splitlines()[-1])


def sglang_parser() -> argparse.ArgumentParser:
    from sglang.srt.server_args import ServerArgs

    parser = argparse.ArgumentParser(add_help=False)
    ServerArgs.add_cli_args(parser)
    return parser


def find_problem(options: dict[str, Any], parser: argparse.ArgumentParser) -> str:
    """Returns the error message for the first invalid option, or an empty string if all are valid."""

    def refuse(message: str) -> None:
        raise ValueError(message)

    parser.error = refuse  # type: ignore[assignment]
    flags = parser._option_string_actions
    actions = {flag.lstrip("-").replace("-", "_"): action for flag, action in flags.items()}
    for key, value in options.items():
        matches = [key] if key in actions else [name for name in actions if name.startswith(key)]
        if len(matches) != 1:
            return f"rollout.sglang.{key}: SGLang has no such option{suggest(key, actions)}"
        is_switch = actions[matches[0]].nargs == 0
        if value is not None and is_switch != isinstance(value, bool):
            wanted = "true or false" if is_switch else "a value"
            return f"rollout.sglang.{key}: takes {wanted}, not {json.dumps(value)}"
        if value is False and matches[0] in NEGATABLE - {key}:
            return f"rollout.sglang.{key}: to turn it off, write out {matches[0]} in full"
        try:
            parser.parse_args(["--model-path=model", *as_arguments({key: value})])
        except ValueError as error:
            return f"rollout.sglang.{key}: {error}"
    return ""


if __name__ == "__main__":
    speed_up_imports()
    print(json.dumps(find_problem(json.load(sys.stdin), sglang_parser())))
