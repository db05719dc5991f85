"""The command line and environment of every cluster recipe's engines, through SGLang's own checks."""

import itertools
import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from megarl.chat.processor import has_processor
from megarl.cluster.host import Node
from megarl.cluster.nodes import Nodes
from megarl.cluster.placement import place
from megarl.cluster.role_variables import role_env
from megarl.config import load_config
from megarl.engines.engine_checks import replay_problem_of_server
from megarl.engines.engine_group import EngineGroup
from megarl.engines.memory_fraction import GIB, default_mem_fraction
from megarl.engines.server_args import can_start_empty
from megarl.models.hf_config import read_config
from tests.support.workers import ROOT

RECIPES = sorted(path.stem for path in (ROOT / "recipes" / "cluster").glob("*.yaml") if path.stem != "base")
REPLAY = "qwen3-235b-a22b-grpo actor.replay_experts=true"
NO_REPLAY = "qwen3-235b-a22b-grpo actor.replay_experts=false"
NVLS = "llama3.3-70b-grpo rollout.sglang.enable_nccl_nvls=true"
TURNED_OFF = "qwen3-8b-grpo rollout.sglang.dllm_fdfo=false"
FP8 = "deepseek-v3-grpo rollout.quantization=fp8 rollout.tp=16 actor.replay_experts=false"
DEEP_EP = "qwen3-235b-a22b-grpo actor.replay_experts=true rollout.sglang.moe_a2a_backend=deepep"
SEPARATE_GPUS = "qwen3-235b-a22b-grpo cluster.colocate=false cluster.nodes=18"
SEPARATE_GPUS_WITH_REPLAY = f"{SEPARATE_GPUS} actor.replay_experts=true"
GPUS = {"H100": (80 * GIB, (9, 0)), "B200": (180 * GIB, (10, 0))}
QUANTIZED_FILES = {
    "deepseek_v3": {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
    "gpt_oss": {"quant_method": "mxfp4"},
}
VARIANTS = [REPLAY, NO_REPLAY, NVLS, TURNED_OFF, FP8, DEEP_EP, SEPARATE_GPUS, SEPARATE_GPUS_WITH_REPLAY]
CASES = list(itertools.product([*RECIPES, *VARIANTS], GPUS))
CASES.remove(("glm5-grpo", "B200"))  # FP8 with DeepEP is refused there
# As many users have it in their shell.
INHERITED = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True", "PATH": os.environ["PATH"]}

pytestmark = [pytest.mark.workers, pytest.mark.long]


class RecordingNodes(Nodes):
    """Nodes with imaginary GPUs and no Ray, whose hosts only record what they are told to launch."""

    def __init__(self, config, folder, gpu):
        self._config, self._role_envs, self.launches = config, {}, []
        self.placement, self.logs = place(config, config.cluster.gpus_per_node), folder
        gpus = [str(gpu) for gpu in range(config.cluster.gpus_per_node)]
        self.nodes = [Node("127.0.0.1", gpus, 96, {}, *GPUS[gpu])] * config.cluster.nodes
        self.model_folders = [folder] * len(self.nodes)
        self.engines_start_empty = can_start_empty(config)
        ports = itertools.count(20000)
        host = {
            "free_port": lambda: next(ports),
            "model_config": read_config,
            "has_processor": has_processor,
            "scratch_file": lambda: folder / "meeting",
            "role_env": lambda config, role: role_env(config, role, INHERITED, on_gpu=True),
            "launch": lambda name, module, args, env, log: self.launches.append((args, INHERITED | env)),
        }
        self.hosts = SimpleNamespace(
            call_one=lambda node, method, *args: host[method.__name__](*args),
            call=lambda method, *args: [host[method.__name__](*args)] * len(self.nodes),
        )


def record_launch(case, gpu, folder):
    import transformers

    recipe, *overrides = case.split()
    config = load_config(ROOT / "recipes" / "cluster" / f"{recipe}.yaml", overrides)
    model = transformers.AutoConfig.for_model(**config.model.dimensions[config.model.path])
    kind = "ForConditionalGeneration" if hasattr(model, "text_config") else "ForCausalLM"
    model.architectures = [type(model).__name__.replace("Config", kind)]
    if model.model_type in QUANTIZED_FILES:
        model.quantization_config = QUANTIZED_FILES[model.model_type]
    model.save_pretrained(folder)
    if hasattr(model, "vision_config"):
        (folder / "preprocessor_config.json").write_text("{}")
    nodes = RecordingNodes(config, folder, gpu)
    EngineGroup(config, nodes, first_step=0)
    return config, nodes


@pytest.fixture(scope="module")
def verdicts(tmp_path_factory):
    """For each case and GPU: the config, its nodes, and what SGLang makes of the last engine's launches."""
    folder, launches, found = tmp_path_factory.mktemp("launches"), [], {}
    for case, gpu in CASES:
        config, nodes = record_launch(case, gpu, tmp_path_factory.mktemp("model"))
        last = nodes.launches[-len(nodes.launches) // len(nodes.placement.engines) :]
        found[case, gpu] = config, nodes, slice(len(launches), len(launches) + len(last))
        launches += [{"gpu": gpu, "args": args, "env": env} for args, env in last]
    (folder / "in").write_text(json.dumps(launches))
    command = [sys.executable, "-m", "tests.support.sglang_verdicts", folder / "in", folder / "out"]
    subprocess.run(command, cwd=ROOT, env=os.environ | {"HF_HUB_OFFLINE": "1"}, check=True)
    results = json.loads((folder / "out").read_text())
    return {key: (config, nodes, results[own]) for key, (config, nodes, own) in found.items()}


@pytest.mark.parametrize(("case", "gpu"), CASES)
def test_sglang_accepts_the_launch_and_agrees_with_the_actor(verdicts, case, gpu):
    config, nodes, processes = verdicts[case, gpu]
    actor = nodes.device_env("actor", 0, nodes.placement.trainers["actor"])
    gpus = []
    for process in processes:
        assert "error" not in process, process["error"]
        options, env = process["options"], process["env"]
        assert (options["device"], options["load_format"]) == ("cuda", "dummy")
        assert (process["quantization"] or "none") == config.rollout.quantization
        gpus += range(
            options["base_gpu_id"], options["base_gpu_id"] + options["tp_size"] // options["nnodes"]
        )
        for name in ("NCCL_CUMEM_ENABLE", "NCCL_NVLS_ENABLE"):
            assert env[name] == actor[name]
        assert options["enable_memory_saver"] == config.cluster.colocate
        assert not (config.actor.replay_experts and replay_problem_of_server(options))
        planned = default_mem_fraction(config, GPUS[gpu][0])
        assert options["mem_fraction_static"] == pytest.approx(planned, abs=0.02)  # its own, if not colocated
        if config.cluster.colocate:
            graphs = options["cuda_graph_config"]
            assert env["SGLANG_MEMORY_SAVER_CUDA_GRAPH"] == "1"
            assert (graphs["decode"]["backend"], graphs["prefill"]["backend"]) == ("full", "disabled")
    assert gpus == [slot.index for slot in nodes.placement.engines[-1]]


def test_options_take_effect(verdicts):
    def resolved(case, name, gpu="B200"):
        return verdicts[case, gpu][2][0]["options"][name]

    assert resolved(NO_REPLAY, "moe_runner_backend") == "flashinfer_trtllm"  # which records no experts
    assert resolved(REPLAY, "moe_runner_backend") == "triton"
    assert resolved(FP8, "moe_runner_backend") == resolved(FP8, "fp8_gemm_runner_backend") == "triton"
    assert resolved(FP8, "fp8_gemm_runner_backend", "H100") == "auto"  # which is DeepGEMM there
    assert [resolved("deepseek-v3-grpo", name) for name in ("attn_dp_size", "ep_size", "dp_size")] == [
        8,
        16,
        1,
    ]
    assert "CUDA graphs for prefill" in replay_problem_of_server(
        verdicts[SEPARATE_GPUS, "H100"][2][0]["options"]
    )
    assert resolved("qwen3-8b-grpo", "dllm_fdfo") and not resolved(TURNED_OFF, "dllm_fdfo")
    assert resolved("llama3.3-70b-grpo", "cuda_graph_config")["prefill"]["backend"] == "breakable"
