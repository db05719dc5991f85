"""The parts of preflight that need no Megatron rank and no engine."""

import itertools
import json
import math
import shutil
import sys

import pytest
import torch

from megarl.batch import Batch, Ragged
from megarl.checks.preflight import run_checks, trial_run
from megarl.checks.preflight.real_model import read_real_model
from megarl.checks.preflight.small_config import PARALLELISMS, parallelisms_of, small_config, small_layouts
from megarl.checks.preflight.tiny_model import load_reference, save_tiny_model
from megarl.cli.preflight import preflight
from megarl.cluster.placement import place
from megarl.config import load_config
from megarl.config.comparing import check_resumable
from megarl.config.schema.trainer import TrainerConfig
from megarl.controller import runs
from megarl.errors import InputError
from megarl.models.hf_config import parse_architecture, read_config, shrink
from tests.support import tiny_models
from tests.support.workers import ROOT, write_prompts

RECIPES = sorted(path.stem for path in (ROOT / "recipes" / "cluster").glob("*.yaml") if path.stem != "base")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_models.save_model(tmp_path_factory.mktemp("model"), "qwen3_moe")


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.long
def test_a_cluster_recipe_becomes_two_small_runs_that_pass_all_checks(recipe, folder, tmp_path):
    prompts = write_prompts(tmp_path / "prompts.jsonl")
    real = load_config(f"cluster/{recipe}", [f"data.train={prompts}", f"data.validation={prompts}"])
    before, config_json = real.model_dump(), real.model.dimensions[real.model.path]
    text = config_json.get("text_config", config_json)
    small_vocabulary = (
        config_json | {"text_config": text | {"vocab_size": 99}}
        if text is not config_json
        else config_json | {"vocab_size": 99}
    )
    model = save_tiny_model(real, small_vocabulary, folder, tmp_path / "model")
    first, second = trial_run.trial_configs(real, place(real, 8), model, tmp_path)
    for config in (first, second):
        runs.check(config)
        assert sum(map(len, place(config, 0).trainers.values())) <= 4
        assert (config.data, config.mask, config.reward.function) == (
            real.data,
            real.mask,
            real.reward.function,
        )
    check_resumable(second, first.model_dump(mode="json"), tmp_path)
    assert model.parameters < 10**6 and real.model_dump() == before


@pytest.mark.parametrize(
    ("kind", "temperature"),
    [
        ("llama", 1.0),
        ("deepseek_v3", 0.6),
        ("gemma3", 1.5),
        ("qwen3_5_moe", 1.0),
        *(
            pytest.param(kind, 1.0, marks=pytest.mark.slow)
            for kind in ("glm4_moe_lite", "minimax_m2", "kimi_k25", "gemma4_moe")
        ),
    ],
)
def test_the_tiny_model_keeps_ending_its_turns_while_each_step_changes_its_logprobs(
    kind, temperature, tmp_path
):
    source = tiny_models.save_model(tmp_path / "real", kind, vocab_size=5000)
    config = load_config(None, [f"rollout.temperature={temperature}"])
    model = save_tiny_model(config, read_config(source), source, tmp_path / "tiny")
    reference, history = load_reference(tmp_path / "tiny", config.model), []
    optimizer = torch.optim.Adam(reference.parameters(), small_config(config, model, tmp_path).actor.lr)
    tokens = torch.randint(5000, (4, 20), generator=torch.Generator().manual_seed(1))
    for _ in range(12):  # the most that preflight takes, all of them on the entropy bonus
        logprobs = (reference(tokens).logits / temperature).log_softmax(-1)
        optimizer.zero_grad()
        (logprobs.exp() * logprobs).sum(-1).mean().backward()
        optimizer.step()
        history.append(logprobs.detach())
    first, last = (history[step][..., tiny_models.EOS].exp() for step in (0, -1))
    assert 1 / 12 < first.median() < 1 / 6 and last.median() > 1 / 30 and last.min() > 1 / 300
    assert (history[1] - history[0]).abs().mean() > 5e-4


@pytest.mark.parametrize("mistake", [{"rope_parameters": {"rope_theta": 500.0}}, {"norm_topk_prob": False}])
def test_the_tiny_model_reveals_a_wrong_setting_in_a_layer(folder, tmp_path, mistake):
    config, tiny = load_config(None, []), tmp_path / "tiny"
    save_tiny_model(config, read_config(folder), folder, tiny)
    batch = batch_with_logprobs(load_reference(tiny, config.model))
    (tiny / "config.json").write_text(json.dumps(read_config(tiny) | mistake))
    finding = run_checks.check_trainer_logprobs("", batch, load_reference(tiny, config.model), None, 2)
    assert finding.failed, finding


def test_two_layouts_of_four_ranks_cover_exactly_the_parallelisms_of_the_real_layout(folder):
    model = parse_architecture(shrink(read_config(folder)), "")
    for sizes in itertools.product((1, 4), repeat=len(PARALLELISMS)):
        real = TrainerConfig(**dict(zip(PARALLELISMS, sizes, strict=True)))
        if real.vpp > real.pp or real.ep * real.etp > real.tp * real.cp * real.dp:
            continue
        layouts = small_layouts(real, model, 4)
        assert all(math.prod(layout[kind] for kind in ("tp", "pp", "cp", "dp")) <= 4 for layout in layouts)
        assert {kind for layout in layouts for kind in parallelisms_of(layout)} == set(
            parallelisms_of(real.model_dump())
        )


def test_the_real_weights_are_checked_only_if_they_are_local(folder, tmp_path):
    def findings(path, *settings):
        return read_real_model(load_config(None, [f"model.path={path}", *settings]), 0, None).findings

    bare = shutil.copytree(folder, tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    short = "rollout.max_new_tokens=8"
    assert [finding.verdict for path in (folder, bare) for finding in findings(path, short)] == [
        "ok",
        "skipped",
    ]
    with pytest.raises(InputError, match="shape"):
        findings(folder, short, "model.overrides.moe_intermediate_size=8")


def test_the_plan_is_printed_and_missing_data_are_refused_before_ray_starts(
    folder, tmp_path, monkeypatch, capfd
):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setitem(sys.modules, "fla", None)
    monkeypatch.setattr(trial_run, "ray_session", None)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with pytest.raises(InputError, match="absent"):
        preflight("cpu/demo", [f"model.path={folder}", "data.train=absent.jsonl"])
    assert "GiB per rank" in capfd.readouterr().out and not list(tmp_path.glob("megarl-*"))


def batch_with_logprobs(reference, shift=0.0):
    prompts, responses = [[1, 5, 6], [1, 7]], [[8, 9, 2], [2]]
    with torch.no_grad():
        rows = [
            tiny_models.logprobs(reference, *row, temperature=2)
            for row in zip(prompts, responses, strict=True)
        ]
    trainer = [rows[0].index_fill(0, torch.tensor(1), math.nan), rows[1] + shift]  # with an observation
    return Batch(
        group=[0, 1],
        prompt_ids=Ragged.from_rows(prompts, torch.int64),
        response_ids=Ragged.from_rows(responses, torch.int64),
        reward=[0.0, 1.0],
        logprobs=Ragged.from_rows(rows, torch.float32),
        old_logprobs=Ragged.from_rows(trainer, torch.float32),
        weight_version=[1, 0],
    )


def test_a_trainer_or_an_engine_that_computes_another_model_fails(folder):
    reference = tiny_models.load_model(folder)
    right, wrong = batch_with_logprobs(reference), batch_with_logprobs(reference, shift=0.01)
    assert [
        run_checks.check_trainer_logprobs("", batch, reference, None, 2).verdict for batch in (right, wrong)
    ] == [
        "ok",
        "FAILED",
    ]
    for version, verdict in ((0, "FAILED"), (1, "ok")):  # the wrong row is stale under the second
        assert (
            run_checks.check_engine_logprobs(
                [wrong], [{"step": 1, "rollout/weight_version": version}]
            ).verdict
            == verdict
        )


def test_a_reward_function_that_raises_fails_its_task_and_a_step_without_an_update_fails(folder):
    batch = batch_with_logprobs(tiny_models.load_model(folder)).replace(
        task=["a", "b"], error=["", "KeyError: 'answer'"]
    )
    good, bad = run_checks.check_rewards([batch, batch])
    assert (good.subject, good.verdict, bad.subject, bad.verdict) == (
        "rewards of a",
        "ok",
        "rewards of b",
        "FAILED",
    )
    assert "2 of 2 rows failed" in bad.detail and "KeyError: 'answer'" in bad.detail
    step = {"step": 1, "actor/optimizer_steps": 0, "actor/non_finite_steps": 0, "mask/num_env_filtered": 16}
    assert "mask/num_env_filtered 16" in run_checks.check_updates([step]).detail
