"""The options that an engine is started with, and the configs that are refused before one starts."""

import contextlib
import socket
from types import SimpleNamespace

import psutil
import pytest

from megarl.config import load_config
from megarl.engines import engine_checks, server_args
from megarl.engines.external_servers import check_can_reach_actor, check_can_train
from megarl.engines.served_model import ServedModel
from megarl.errors import InputError
from megarl.models.hf_config import parse_architecture
from tests.support.tiny_models import SHAPE, stated_config

VERLS_LENGTHS = ["data.max_prompt_tokens=2048", "rollout.max_new_tokens=8192"]


@pytest.fixture(autouse=True)
def without_sglangs_parser(monkeypatch):
    monkeypatch.setattr(engine_checks, "check_options", lambda config: None)


def configured(*overrides):
    return load_config(None, list(overrides))


def check(*overrides, positions=32768):
    model = parse_architecture(SHAPE | {"model_type": "llama", "max_position_embeddings": positions}, "")
    engine_checks.check_engine(configured(*overrides), model)


@pytest.mark.parametrize(
    ("positions", "limits"),
    [
        (10240, "{}"),
        (32768, "{context_length: 10240}"),
        (32768, "{max_total_tokens: 10240}"),
        (10240, "{context_length: 10000, max_total_tokens: 10000, page_size: 64}"),
    ],
)
def test_lengths_that_do_not_fit_are_refused_with_the_largest_values_that_would(positions, limits):
    settings = [*VERLS_LENGTHS, f"rollout.sglang={limits}"]
    with pytest.raises(InputError, match=r"2048 \+ 8192 tokens do not fit") as refusal:
        check(*settings, positions=positions)
    fixes = [word for word in str(refusal.value).split() if "=" in word]
    assert len(fixes) == 2
    for fix in fixes:
        check(*settings, fix, positions=positions)
        key, value = fix.split("=")
        with pytest.raises(InputError):
            check(*settings, f"{key}={int(value) + 1}", positions=positions)


def test_a_backend_that_records_no_experts_is_refused_with_replay():
    check("rollout.sglang.moe_runner_backend=flashinfer_trtllm")
    with pytest.raises(InputError, match="flashinfer_trtllm records no experts"):
        check("rollout.sglang.moe_runner_backend=flashinfer_trtllm", "actor.replay_experts=true")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("{attn_dp_size: 2}", None),
        ("{attn_dp_size: 2, moe_a2a_backend: deepep, disable_prefill_cuda_graph: false}", None),
        ("{attn_dp_size: 2, disable_prefill_cuda_graph: false}", "CUDA graphs for prefill"),
        ("{attn_dp: 2, cuda_graph_backend_prefill: breakable}", "CUDA graphs for prefill"),
        ("{attn_dp_size: 2, cuda_graph_config: {prefill: {backend: full}}}", "CUDA graphs for prefill"),
        ("{moe_a2a_backend: mooncake}", "mooncake reports wrong experts"),
    ],
)
def test_options_under_which_sglang_reports_wrong_experts_are_refused_with_replay(options, message):
    settings = ["rollout.tp=2", f"rollout.sglang={options}"]
    check(*settings)
    with pytest.raises(InputError, match=message) if message else contextlib.nullcontext():
        check(*settings, "actor.replay_experts=true")


TRITON = {"fp8_gemm_backend": "triton", "moe_runner_backend": "triton"}


@pytest.mark.parametrize(
    ("capability", "options", "expected"),
    [
        ((9, 0), "{}", {}),
        ((9, 0), "{moe_a2a_backend: deepep}", {}),
        ((10, 0), "{}", TRITON),
        ((12, 0), "{}", TRITON),
        (None, "{}", TRITON),
        ((8, 0), "{}", "capability 8.9 or more"),
        ((10, 0), "{moe_a2a_backend: deepep}", "moe_a2a_backend: on Blackwell"),
        ((10, 0), "{fp8_gemm_backend: deep_gemm}", "fp8_gemm_backend: on Blackwell"),
        ((10, 3), "{moe_runner_backend: deep_gemm}", "moe_runner_backend: on Blackwell"),
    ],
)
def test_fp8_kernels_depend_on_the_gpu_and_those_that_cannot_sync_are_refused(capability, options, expected):
    config = configured("rollout.quantization=fp8", f"rollout.sglang={options}")
    model = ServedModel(config, SHAPE | {"model_type": "llama"}, synced=True)
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            model.options(on_gpu=True, capability=capability)
    else:
        chosen = model.options(on_gpu=True, capability=capability)
        assert {name: value for name, value in chosen.items() if name.endswith("backend")} == expected


@pytest.mark.parametrize(
    ("options", "freed"),
    [
        ("{}", True),
        ("{cuda_graph_backend_prefill: breakable}", False),
        ("{cuda_graph_config: {decode: {backend: breakable}}}", False),
        ("{disable_prefill_cuda_graph: false}", False),
    ],
)
def test_graphs_are_freed_only_where_sglang_can(options, freed):
    config = configured("cluster.colocate=true", f"rollout.sglang={options}")
    assert ("SGLANG_MEMORY_SAVER_CUDA_GRAPH" in server_args.server_env(config, "", "", on_gpu=True)) == freed
    assert not server_args.frees_graphs(configured(f"rollout.sglang={options}"))


def test_an_engine_reads_weights_from_disk_if_a_sync_may_not_send_them_all():
    assert server_args.can_start_empty(configured("rollout.sglang.page_size=16"))
    for option in ("quantization=fp8", "speculative-algorithm=EAGLE", "load_format=auto"):
        assert not server_args.can_start_empty(configured(f"rollout.sglang.{option}"))


def test_engines_of_other_hosts_are_refused_where_the_run_listens_on_loopback(monkeypatch):
    """Names and interfaces are made up here, and nothing is connected to."""
    names = {"localhost": "127.0.0.1", "here": "192.0.2.1", "there": "192.0.2.2"}

    def resolve(host, port):
        if host not in names:
            raise socket.gaierror("unknown")
        return [(None, None, None, None, (names[host], 0))]

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: {"eth0": [SimpleNamespace(address=names["here"])]})
    check_can_reach_actor(["localhost:1", "http://here:2/"], "127.0.0.1")
    check_can_reach_actor(["there:1"], names["here"])
    with pytest.raises(InputError, match=r"there:1 is on another host.*megarl-node head"):
        check_can_reach_actor(["here:1", "there:1"], "127.0.0.1")
    with pytest.raises(InputError, match="cannot find the host of typo:1"):
        check_can_reach_actor(["typo:1"], "127.0.0.1")


@pytest.mark.parametrize(
    ("model_type", "fields", "settings", "message"),
    [
        ("deepseek_v3", {}, "rollout.tp=16 rollout.quantization=fp8", None),
        ("deepseek_v3", {}, "rollout.tp=32 rollout.quantization=fp8", "576 hidden units of an MLP"),
        ("deepseek_v3", {}, "rollout.tp=3", "3 does not divide the 128 attention heads"),
        ("deepseek_v3", {}, "rollout.tp=4 rollout.sglang.ep_size=3", "3 does not divide rollout.tp"),
        ("deepseek_v3", {"moe_intermediate_size": 36}, "rollout.tp=8", "the 36 hidden units of an expert"),
        ("qwen3_moe", {"moe_intermediate_size": 36}, "rollout.tp=8 rollout.sglang.ep_size=2", None),
        ("deepseek_v3", {}, "rollout.tp=8 rollout.sglang.attn_dp_size=3", "attn_dp_size: 3 does not divide"),
        ("deepseek_v3", {}, "rollout.tp=256 rollout.sglang.attn_dp_size=2", None),
        (
            "deepseek_v3",
            {},
            "rollout.tp=32 rollout.quantization=fp8 rollout.sglang.attn_dp_size=8",
            "576 hid",
        ),
        ("qwen3_next", {"linear_num_key_heads": 4}, "rollout.tp=8", "8 does not divide the 4 "),
        ("gpt_oss", {}, "rollout.quantization=fp8", "no FP8 experts that have biases"),
        ("llama", {}, "rollout.quantization=fp8 model.dtype=float32", "needs model.dtype=bfloat16"),
        (
            "llama",
            {},
            "rollout.quantization=fp8 rollout.sglang.load_format=auto",
            "would read the model's files",
        ),
        ("llama", {}, "rollout.sglang.json_model_override_args={}", "model.overrides"),
    ],
)
def test_an_engine_must_be_able_to_divide_and_hold_the_familys_layers(model_type, fields, settings, message):
    import transformers

    model = parse_architecture(transformers.AutoConfig.for_model(model_type, **fields).to_dict(), "")
    with pytest.raises(InputError, match=message) if message else contextlib.nullcontext():
        engine_checks.check_engine(configured(*settings.split()), model)


def test_an_engine_that_only_evaluates_reads_a_quantised_checkpoint_as_it_is():
    hf_config = SHAPE | {"model_type": "llama"}
    hf_config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    assert ServedModel(configured(), hf_config, synced=False).options(on_gpu=True) == {}
    assert ServedModel(configured(), hf_config, synced=True).options(on_gpu=True) == {
        "quantization": "unquant",
        "json_model_override_args": {"quantization_config": None},
    }


def test_gemma_4_does_not_train_on_servers_that_megarl_did_not_launch():
    model = ServedModel(load_config(None, []), stated_config("gemma4_moe"), synced=True)
    with pytest.raises(InputError, match="a weight sync does not reach all of SGLang's own Gemma 4"):
        check_can_train("http://127.0.0.1", {"dp_size": 1, "pp_size": 1}, model)
