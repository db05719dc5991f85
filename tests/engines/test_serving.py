"""Each family in SGLang's own model runner, with the weights that the actor's ranks gather."""

import json
import shutil

import pytest
import torch

from megarl.chat.processor import has_processor
from megarl.config import load_config
from megarl.engines import engine_checks, fp8, server_args
from megarl.engines.images import image_data
from megarl.engines.served_model import ServedModel
from megarl.models.hf_config import apply_overrides, read_architecture, read_config
from megarl.sync.buckets import flatten, pack_buckets
from megarl.sync.deltas import accepted_checksums, encode, find_mismatches
from tests.support import tiny_models, vision_models
from tests.support.image_prompts import expand
from tests.support.model_files import INT4, narrow_folder
from tests.support.workers import ON_CPU, ROOT, CallByNameGroup, weights_of

ROWS = [
    torch.randint(3, tiny_models.VOCAB, (n,), generator=torch.Generator().manual_seed(n)).tolist()
    for n in (44, 19)
]
CACHED, DECODED = 7, 5
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 16}
# The least that block-FP8 takes.
BLOCKS = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 64}
LATENT_BLOCKS = {
    "moe_intermediate_size": 128,
    "qk_nope_head_dim": 64,
    "qk_rope_head_dim": 64,
    "v_head_dim": 32,
}
GATED_BLOCKS = {"moe_intermediate_size": 128, "shared_expert_intermediate_size": 128}

pytestmark = [pytest.mark.workers, pytest.mark.long]


@pytest.fixture(scope="module")
def sglang(ray, tmp_path_factory):
    env = server_args.server_env(load_config(None, []), "127.0.0.1", "", on_gpu=False)
    env |= {"PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": ""}
    runner = CallByNameGroup(
        "sglang", [{"runtime_env": {"env_vars": env}}], tmp_path_factory.mktemp("logs"), 300
    )
    runner.build_all("tests.support.sglang_runner:Runner")
    yield lambda method, *args: runner.call_one(0, method, *args)
    runner.stop()


def start_empty(sglang, folder, tmp_path, *settings, hf_config=None):
    """Starts an engine as a training run does, from a folder without weights."""
    bare = shutil.copytree(folder, tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors*"))
    (bare / "config.json").write_text(json.dumps(hf_config or read_config(folder)))
    config = load_config(None, [*ON_CPU, "rollout.max_new_tokens=8", *settings])
    engine_checks.check_engine(config, read_architecture(bare, config.model))
    model = ServedModel(config, read_config(bare), synced=True, has_processor=has_processor(bare))
    options = server_args.server_options(config, on_gpu=False, model=model)
    options |= {"load_format": "dummy", "max_total_tokens": 1024, "max_running_requests": 4}
    env = server_args.server_env(config, "127.0.0.1", "", on_gpu=False) | model.env()
    env["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{tmp_path / 'meeting'}"
    sglang("start", server_args.server_args(bare, options), env)


def sync(sglang, weights, convert=dict):
    """Sends the weights in the smallest possible buckets."""
    sglang("sync", [flatten(convert(bucket)) for bucket in pack_buckets(weights.items(), limit=1)])


@torch.no_grad()
def logprob_errors(sglang, reference):
    logprobs, _ = sglang("score", ROWS, CACHED, DECODED)
    expected = [reference(torch.tensor([row])).logits[0, -DECODED - 1 :].log_softmax(-1) for row in ROWS]
    return (logprobs - torch.stack(expected)).abs()


def check_delta(sglang, weights):
    """Checks that a delta passes its checksums, and leaves the same tensors as a full sync does."""
    random = torch.Generator().manual_seed(0)
    changed = {name: torch.rand(tensor.shape, generator=random) < 0.1 for name, tensor in weights.items()}
    new = {name: torch.where(changed[name], -tensor, tensor) for name, tensor in weights.items()}
    delta = {name: tensor.masked_fill(~changed[name], torch.nan) for name, tensor in new.items()}
    messages = [encode(bucket) for bucket in pack_buckets(delta.items(), limit=2**16)]
    before, held = sglang("tensors"), {}
    for (header, _), checksums in zip(messages, sglang("sync_delta", messages), strict=True):
        held |= zip(header["manifest"]["names"], checksums, strict=True)
    failed = find_mismatches(
        {name: accepted_checksums(tensor).tolist() for name, tensor in new.items()}, held
    )
    assert not failed, failed
    after_delta = sglang("tensors")
    sync(sglang, new)
    assert all(torch.equal(after_delta[name], tensor) for name, tensor in sglang("tensors").items())
    assert not all(torch.equal(after_delta[name], tensor) for name, tensor in before.items())


@torch.no_grad()
def check_experts(sglang, reference, model):
    """Checks that the engine reports experts for every layer, and the same ones as transformers chooses."""
    _, reported = sglang("score", ROWS, CACHED, DECODED)
    chosen = {}
    for name, module in reference.named_modules():
        if name.endswith(".experts"):  # it is called with the tokens, their experts, and their weights
            layer = int(name.partition("layers.")[2].partition(".")[0])
            module.register_forward_pre_hook(lambda _, args, layer=layer: chosen.update({layer: args[1]}))
    reference(torch.tensor(ROWS[:1]))
    assert chosen and reported[0].flatten(1).shape == (len(ROWS[0]), model.routes_per_token)
    for layer, experts in chosen.items():
        assert torch.equal(reported[0][:, layer].sort().values.long(), experts.sort().values)


@pytest.mark.parametrize("kind", tiny_models.KINDS)
def test_an_empty_engine_computes_what_transformers_does_after_a_sync(
    sglang, ranks, model_folder, tmp_path, kind
):
    # On a CPU, SGLang takes Qwen2's head_dim to be hidden / heads, as it is in the released models.
    folder = model_folder(kind, **({"head_dim": 8} if kind == "qwen2" else {}))
    model, reference = read_architecture(folder), tiny_models.load_model(folder)
    start_empty(sglang, folder, tmp_path, f"actor.replay_experts={bool(model.experts)}")
    weights = weights_of(ranks.start(folder))
    # SGLang keeps these in bfloat16, whatever the model's type.
    weights |= {name: tensor.bfloat16().float() for name, tensor in weights.items() if name.endswith("sinks")}
    sync(sglang, weights)
    errors = logprob_errors(sglang, reference)
    assert errors.max() < 1e-3, errors.amax(-1)
    if model.experts:
        check_experts(sglang, reference, model)
    check_delta(sglang, weights)


@torch.no_grad()
def logprob_errors_with_images(sglang, reference, folder):
    """The cached part ends inside an image. Some placeholders are of no image, and one row has no image."""
    sampled = vision_models.IMAGE_TOKEN
    ending = [7, sampled, 8, 9, sampled, 10, 11]
    beginnings = [[1, 5, "wide", 6], [1, 5, "twin", 6], [1, sampled, 4, "tall", sampled, "wide"], ROWS[1]]
    rows, images = zip(*(expand(reference, folder, row + ending) for row in beginnings), strict=True)
    logprobs, _ = sglang("score", rows, CACHED, DECODED, list(map(image_data, images)))
    expected = []
    for row, spans in zip(rows, images, strict=True):
        hidden = vision_models.hidden_states(reference, row, [s.path for s in spans], [s[1:] for s in spans])
        expected.append(reference.lm_head(hidden[-DECODED - 1 :]).log_softmax(-1))
    assert (expected[0] - expected[1]).abs().max() > 0.01  # the image matters
    return (logprobs - torch.stack(expected)).abs()


@pytest.mark.parametrize("kind", vision_models.KINDS)
def test_an_empty_engine_sees_images_as_transformers_does_after_a_sync(sglang, vision_folder, tmp_path, kind):
    folder = vision_folder(kind)
    reference = vision_models.load_model(folder)
    weights = vision_models.stored_tensors(reference)
    start_empty(sglang, folder, tmp_path, "model.train_vision=true")
    sync(sglang, weights)
    errors = logprob_errors_with_images(sglang, reference, tmp_path)
    assert errors.max() < 1e-3, errors.amax(-1)
    check_delta(sglang, weights)


@pytest.mark.parametrize("kind", ["smolvlm", "qwen3_vl_moe"])
def test_without_its_processor_a_model_has_no_tower_in_the_engine(sglang, vision_folder, tmp_path, kind):
    folder = vision_folder(kind)
    reference, tower = vision_models.load_model(folder), read_architecture(folder).vision
    weights = vision_models.stored_tensors(reference)
    weights = {name: tensor for name, tensor in weights.items() if name not in tower.shapes}
    start_empty(sglang, folder, tmp_path, "model.processor=null")
    sync(sglang, weights)
    assert logprob_errors(sglang, reference).max() < 1e-3
    assert not [name for name in sglang("tensors") if "vis" in name]


def test_overrides_reach_the_engine_of_a_dense_qwen3_vl(sglang, vision_folder, tmp_path):
    folder, overrides = (
        vision_folder("qwen3_vl"),
        {"text_config": {"rope_scaling": YARN, "max_position_embeddings": 128}},
    )
    changed = shutil.copytree(folder, tmp_path / "changed")
    (changed / "config.json").write_text(json.dumps(apply_overrides(read_config(folder), overrides)))
    reference = vision_models.load_model(changed)
    start_empty(sglang, folder, tmp_path, f"model.overrides={json.dumps(overrides)}")
    sync(sglang, vision_models.stored_tensors(reference))
    assert logprob_errors_with_images(sglang, reference, tmp_path).max() < 1e-3


def test_float32_tensors_reach_a_bfloat16_engine_as_exactly_as_it_holds_them(sglang, model_folder, tmp_path):
    folder = shutil.copytree(model_folder("qwen3_5"), tmp_path / "model")
    published = narrow_folder(folder, but=r"A_log|linear_attn\.norm")
    weights = {name: published[name] for name in read_architecture(folder).shapes}
    start_empty(sglang, folder, tmp_path, "model.dtype=bfloat16")
    sync(sglang, weights)
    held = {name.partition("layers.")[2]: tensor for name, tensor in sglang("tensors").items()}
    ours = {name.partition("layers.")[2]: tensor for name, tensor in weights.items()}
    decay, norm = "0.linear_attn.A_log", "0.linear_attn.norm.weight"
    assert torch.equal(held[decay], ours[decay]) and torch.equal(held[norm], ours[norm].bfloat16().float())
    check_delta(sglang, weights)


@pytest.mark.parametrize("kind", ["qwen3", "deepseek_v3", "qwen3_next", "qwen3_5"])
def test_yarn_from_the_overrides_reaches_the_engine(sglang, ranks, model_folder, tmp_path, kind):
    folder, overrides = model_folder(kind), {"rope_scaling": YARN, "max_position_embeddings": 128}
    overrides = {"text_config": overrides} if kind in tiny_models.TOWERS else overrides
    setting = f"model.overrides={json.dumps(overrides)}"
    start_empty(sglang, folder, tmp_path, setting)
    sync(sglang, weights_of(ranks.start(folder, setting)))
    scaled = shutil.copytree(folder, tmp_path / "scaled")
    (scaled / "config.json").write_text(json.dumps(apply_overrides(read_config(folder), overrides)))
    assert (
        logprob_errors(sglang, tiny_models.load_model(scaled)).max()
        < 1e-3
        < 0.01
        < logprob_errors(sglang, tiny_models.load_model(folder)).max()
    )


@pytest.mark.parametrize(
    ("kind", "quantization"),
    [
        (
            "deepseek_v3",
            {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
        ),
        pytest.param(
            "deepseek_v32",
            {
                "quant_method": "fp8",
                "activation_scheme": "dynamic",
                "scale_fmt": "ue8m0",
                "weight_block_size": [128, 128],
            },
            marks=pytest.mark.slow,
        ),
        ("gpt_oss", {"quant_method": "mxfp4"}),
        ("kimi_k25", INT4),
    ],
)
def test_the_engine_of_a_quantised_checkpoint_takes_plain_weights(
    sglang, ranks, model_folder, tmp_path, kind, quantization
):
    folder = model_folder(kind)
    hf_config = read_config(folder) | {"dtype": "bfloat16"}
    hf_config.get("text_config", hf_config).update(quantization_config=quantization, dtype="bfloat16")
    start_empty(sglang, folder, tmp_path, hf_config=hf_config)
    sync(sglang, weights_of(ranks.start(folder)))
    assert logprob_errors(sglang, tiny_models.load_model(folder)).max() < 1e-3


@pytest.mark.parametrize(
    ("kind", "sizes"),
    [
        pytest.param("qwen3", {}, marks=pytest.mark.slow),
        pytest.param("gemma3", {}, marks=pytest.mark.slow),
        ("qwen3_5_moe", GATED_BLOCKS),
        pytest.param("qwen3_next", GATED_BLOCKS, marks=pytest.mark.slow),
        ("glm4_moe", {"moe_intermediate_size": 128}),
        ("deepseek_v3", LATENT_BLOCKS),
        pytest.param("glm4_moe_lite", LATENT_BLOCKS, marks=pytest.mark.slow),
        pytest.param("kimi_k25", LATENT_BLOCKS, marks=pytest.mark.slow),
        pytest.param("minimax_m2", {}, marks=pytest.mark.slow),
        pytest.param(
            "glm_moe_dsa",
            # Every token sees every key, so that rounding cannot change the selection.
            LATENT_BLOCKS | {"index_topk": 64, "num_hidden_layers": 4, "index_topk_pattern": "FSFS"},
            marks=pytest.mark.slow,
        ),
        pytest.param("gemma4", {"global_head_dim": 128, "attention_k_eq_v": False}, marks=pytest.mark.slow),
    ],
)
def test_an_fp8_engine_holds_each_weight_to_within_fp8s_rounding(
    sglang, ranks, model_folder, tmp_path, kind, sizes
):
    folder = model_folder(kind, **BLOCKS | sizes)
    weights = weights_of(ranks.start(folder, "model.dtype=bfloat16"))
    weights = {name: tensor.bfloat16() for name, tensor in weights.items()}
    start_empty(sglang, folder, tmp_path / "plain", "model.dtype=bfloat16")
    sync(sglang, weights)
    plain, (logprobs, _) = sglang("tensors"), sglang("score", ROWS, CACHED, DECODED)

    start_empty(sglang, folder, tmp_path / "fp8", "model.dtype=bfloat16", "rollout.quantization=fp8")
    sync(sglang, weights, fp8.quantize_weights)
    held, dequantized = sglang("tensors"), sglang("fp8_tensors")
    assert sum(tensor.numel() for tensor in dequantized.values()) == fp8.quantized_parameters(
        read_architecture(folder)
    )
    for name, tensor in plain.items():
        if name in dequantized:  # three bits after the leading one
            torch.testing.assert_close(dequantized[name], tensor, rtol=2**-4, atol=1e-5)
        elif "vision" not in name and "projector" not in name:
            assert torch.equal(held[name], tensor), name
    assert 0 < (sglang("score", ROWS, CACHED, DECODED)[0] - logprobs).abs().median() < 0.3


def test_an_empty_engine_in_fp8_takes_the_transposed_experts_of_qwen3_vl(sglang, vision_folder, tmp_path):
    folder = vision_folder("qwen3_vl_moe", **BLOCKS, moe_intermediate_size=256)
    settings = ["model.processor=null", "model.dtype=bfloat16"]
    model = read_architecture(folder, load_config(None, settings).model)
    stored = vision_models.stored_tensors(vision_models.load_model(folder))
    weights = {name: stored[name].bfloat16() for name in model.shapes}
    start_empty(sglang, folder, tmp_path / "plain", *settings)
    sync(sglang, weights)
    plain = sglang("tensors")

    start_empty(sglang, folder, tmp_path / "fp8", *settings, "rollout.quantization=fp8")
    sync(sglang, weights, lambda bucket: fp8.quantize_weights(bucket, fp8.transposed_tensors(model)))
    dequantized = sglang("fp8_tensors")
    assert sum(tensor.numel() for tensor in dequantized.values()) == fp8.quantized_parameters(model)
    for name, tensor in dequantized.items():
        torch.testing.assert_close(tensor, plain[name], rtol=2**-4, atol=1e-5)
