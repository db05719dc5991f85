"""Bad input is refused before any worker starts."""

import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file

from megarl.config import load_config
from megarl.controller.inputs import read_inputs
from megarl.errors import InputError
from megarl.models.hf_config import read_architecture
from tests.support.tiny_models import SHAPE, save_tokenizer


def write_model(folder, tensors=None, **changes):
    """Enough of a model for the checks. The names in `tensors` are left out, or added."""
    (folder / "config.json").write_text(json.dumps(SHAPE | {"model_type": "llama"} | changes))
    save_tokenizer(folder)
    if tensors is not None:
        shapes = read_architecture(folder).shapes
        weights = {name: torch.zeros(shapes.get(name, 1)) for name in shapes.keys() ^ set(tensors)}
        save_file(weights, folder / "model.safetensors")
    return folder


def settings(folder):
    return [
        f"model.path={folder}",
        "data.train=arithmetic:train",
        "reward.function=arithmetic",
        "rollout.max_new_tokens=8",
    ]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "the family 'gpt2' is not one of .*llama, .*mistral"),
        ({"rope_scaling": {"type": "dynamic", "factor": 4.0}}, "rope_type = 'dynamic' is not supported"),
        ({"rope_scaling": {"type": "yarn", "factor": 4.0, "attention_factor": 1.2}}, "read it differently"),
        ({"rope_scaling": {"type": "yarn", "factor": 4.0, "mscale_all_dim": 1.0}}, "read it differently"),
        ({"num_hidden_layers": "4"}, "num_hidden_layers must be a positive whole number, not '4'"),
        ({"num_attention_heads": 0}, "num_attention_heads must be a positive whole number, not 0"),
        ({"num_key_value_heads": 3}, "num_key_value_heads = 3 does not divide num_attention_heads = 4"),
        ({"rms_norm_eps": "small"}, "rms_norm_eps"),
        ({"rope_theta": 0}, "no finite frequencies"),
        ({"model_type": "glm4_moe", "norm_topk_prob": False}, "norm_topk_prob = False is not supported"),
        ({"model_type": "glm4_moe", "n_group": 3}, "n_group = 3 and topk_group = 1 cannot choose"),
        (
            {"rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.5}},
            "partial_rotary_factor",
        ),
        ({"attention_bias": True}, "attention_bias"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"model_type": "qwen3_moe", "mlp_only_layers": [0]}, "mlp_only_layers"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "not a causal language model"),
    ],
)
def test_unsupported_models_are_refused_by_name(tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        read_architecture(write_model(tmp_path, **changes))


@pytest.mark.parametrize(
    ("name", "message"), [("model.norm.weight", "lacks the tensor"), ("model.norm.bias", "has the tensor")]
)
def test_missing_and_unknown_tensors_are_refused(tmp_path, name, message):
    with pytest.raises(InputError, match=f"{message} {name}"):
        read_inputs(load_config(None, settings(write_model(tmp_path, [name]))))


def test_a_sliding_window_bounds_the_sequence(tmp_path):
    folder = write_model(tmp_path, [], model_type="mistral", sliding_window=32)
    with pytest.raises(InputError, match="the model's sliding_window allows 30"):
        read_inputs(load_config(None, [*settings(folder), "data.max_prompt_tokens=23"]))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("actor.tp=3", "actor.tp: 3 does not divide the 4 attention heads"),
        ("actor.tp=4", "actor.tp: 4 does not divide the 2 key-value heads"),
        ("actor.pp=3", "actor.pp: 3 does not divide the 4 layers"),
        ("actor.pp=2 actor.first_stage_layers=4", "leave 0 of the model's 4 layers"),
        ("actor.pp=4 actor.vpp=2", "actor.vpp: 2 does not divide the 1 layers"),
        ("actor.vpp=2", "actor.vpp: needs actor.pp"),
        ("actor.ep=2", "actor.ep: the model has no experts"),
        ("algorithm.estimator=gae critic.tp=3", "critic.tp"),
        ("algorithm.estimator=grpoo", "did you mean grpo"),
        ("reward.function=nowhere.py:f", "reward.function: cannot import"),
        ("data.train=", "data.train: is required"),
        ("data.max_prompt_tokens=505", r"505 \+ 8 tokens do not fit; the model's max_position_embeddings"),
        ("rollout.sglang.max_total_tokens=9", "rollout.sglang.max_total_tokens allows 7"),
        ("rollout.sglang.tp-size=2", "rollout.sglang.tp_size: follows from rollout.tp"),
    ],
)
def test_bad_settings_name_their_key(tmp_path, overrides, message):
    with pytest.raises(InputError, match=message):
        read_inputs(load_config(None, [*settings(write_model(tmp_path, [])), *overrides.split()]))


def test_recorded_rollouts_keep_their_steps_groups_apart_and_must_fit_the_model(tmp_path):
    rows = [
        {"step": step, "group": 0, "prompt_ids": [1], "response_ids": [2], "reward": 0} for step in (1, 2)
    ]
    path = tmp_path / "rows.jsonl"
    config = load_config(None, [f"model.path={write_model(tmp_path, [])}", f"rollout.from_file={path}"])
    path.write_text("\n".join(map(json.dumps, rows)))
    assert read_inputs(config).data.recorded.group.tolist() == [0, 1]
    path.write_text(json.dumps(rows[0] | {"response_ids": [61]}))
    with pytest.raises(InputError, match="has the token 61"):
        read_inputs(config)


def test_recorded_rollouts_need_their_experts_only_for_routing_replay(tmp_path):
    folder = write_model(tmp_path, [], model_type="qwen3_moe", num_experts=4, num_experts_per_tok=2)
    row = {"group": 0, "prompt_ids": [1], "response_ids": [2], "reward": 0}
    path, experts = tmp_path / "rows.jsonl", [0, 1] * SHAPE["num_hidden_layers"] * 2

    def read(second, replay):
        rows = [row | {"step": 1, "routed_experts": experts}, row | {"step": 2, "routed_experts": second}]
        path.write_text("\n".join(map(json.dumps, rows)))
        keys = [f"model.path={folder}", f"rollout.from_file={path}", f"actor.replay_experts={replay}"]
        return read_inputs(load_config(None, keys)).data.recorded

    assert read(experts, replay=True).routed_experts.tolist() == [experts] * 2
    assert "routed_experts" not in read(None, replay=False)
    with pytest.raises(InputError, match=r"rollout\.store_experts=true, or set actor\.replay_experts=false"):
        read(None, replay=True)
    with pytest.raises(InputError, match="makes 8 choices for each token"):
        read(experts[:-1], replay=True)


def test_a_rows_tools_must_reach_the_model_unless_an_agent_passes_its_own(tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps({"prompt": "w4", "answer": 1, "tools": [{"name": "add"}]}))
    with_tools = [*settings(write_model(tmp_path, [])), f"data.train={tmp_path}/a.jsonl"]
    with pytest.raises(InputError, match=r"a\.jsonl, line 1 has tools, but the chat template ignores"):
        read_inputs(load_config(None, with_tools))
    agent = "rollout.agent=megarl.envs.calculator_agent:run"
    assert len(read_inputs(load_config(None, [*with_tools, agent])).data.train[""]) == 1


def test_the_command_exits_with_2_and_one_message_and_starts_nothing(tmp_path):
    (tmp_path / "prompts.jsonl").write_text('{"frage": "?", "answer": 1}\n')
    args = ["train", "cpu/demo", *settings(write_model(tmp_path, [])), "data.train=prompts.jsonl"]
    result = subprocess.run(
        [sys.executable, "-m", "megarl", *args], cwd=tmp_path, capture_output=True, text=True
    )
    assert (result.returncode, result.stdout, len(result.stderr.splitlines())) == (2, "", 1)
    assert "frage" in result.stderr and "data.prompt_key" in result.stderr
    assert not (tmp_path / "runs").exists()
