"""Whole runs of sft and distill, against transformers."""

import json
import random

import pytest
import torch

from megarl.analysis.replay import replay_rollouts
from megarl.batch.rollout_files import read_rollouts
from megarl.config import load_config
from megarl.controller import runs
from megarl.engines.launcher import KEY_VARIABLE
from megarl.engines.teacher_client import TeacherServer
from megarl.errors import InputError
from tests.support import tiny_models
from tests.support.workers import ON_CPU, launched_engines, read_metrics

pytestmark = pytest.mark.workers

LIMIT = 30


def train(run, *settings):
    runs.train(load_config(None, [f"run.dir={run}", *ON_CPU, *settings]))
    return read_metrics(run)


def conversations(path, count, seed):
    """Writes them, and gives each one's turns as ids. The second is over the limit."""
    choose = random.Random(seed)
    talks = [
        [
            choose.choices(range(4, tiny_models.VOCAB), k=choose.randint(1, 5))
            for _ in range(choose.choice([2, 4]))
        ]
        for _ in range(count)
    ]
    talks[1][1] *= LIMIT
    with path.open("w") as file:
        for talk in talks:
            texts = [" ".join(f"w{token}" for token in turn) for turn in talk]
            messages = [{"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(texts)]
            print(json.dumps({"messages": messages}), file=file)
    return talks


def cross_entropy(model, talks):
    """Under the tiny models' template: BOS, then each turn with an EOS."""
    losses = []
    for talk in talks:
        ids = [token for turn in talk for token in (*turn, tiny_models.EOS)]
        trains = [number % 2 == 1 for number, turn in enumerate(talk) for _ in range(len(turn) + 1)]
        if 1 + len(ids) <= LIMIT:
            losses.append(-tiny_models.logprobs(model, [1], ids)[trains])
    return torch.cat(losses).mean()


@pytest.mark.parametrize(
    "stages",
    [
        pytest.param([["run.epochs=2"]], marks=pytest.mark.long, id="unbroken"),
        pytest.param([["run.steps=2"], ["run.epochs=2", "actor.tp=2"]], marks=pytest.mark.slow, id="resumed"),
    ],
)
def test_sft_takes_the_steps_of_transformers_and_adamw(ray, model_folder, tmp_path, stages):
    folder, run = model_folder("llama"), tmp_path / "run"
    rows, held_out = conversations(tmp_path / "a.jsonl", 6, 0), conversations(tmp_path / "b.jsonl", 4, 1)
    settings = [
        f"model.path={folder}",
        "algorithm.objective=sft",
        f"data={{train: {tmp_path}/a.jsonl, validation: {tmp_path}/b.jsonl, shuffle: false}}",
        f"data.max_prompt_tokens={LIMIT}",
        "rollout={prompts_per_step: 4, temperature: 0.5}",
        "actor={lr: 1e-3, max_tokens_per_microbatch: 32}",
    ]
    for stage in stages:
        before, *steps = train(run, *settings, *stage)

    model = tiny_models.load_model(folder)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=0)
    assert before["val/loss"] == pytest.approx(cross_entropy(model, held_out).item(), rel=1e-4)
    for step, first in zip(steps, (0, 4, 8), strict=True):
        loss = cross_entropy(model, (rows * 2)[first : first + 4])
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1).item()
        optimizer.step()
        optimizer.zero_grad()
        assert [step["actor/loss"], step["actor/grad_norm"]] == pytest.approx([loss.item(), norm], rel=1e-3)
        assert not [name for name in step if name.startswith(("reward/", "advantage/", "sync/"))]
    assert [step["mask/num_prompt_filtered"] for step in steps] == [1, 1, 0]
    assert not list((run / "logs").glob("engine*"))
    assert replay_rollouts(run).metrics["mask/num_valid_samples"] == 10

    runs.export(run, tmp_path / "export")
    for trained in (model, tiny_models.load_model(tmp_path / "export")):
        assert steps[-1]["val/loss"] == pytest.approx(cross_entropy(trained, held_out).item(), rel=1e-3)


@torch.no_grad()
def check_stored(batch, field, folder, temperature=1.0):
    """Returns transformers' log-probs of the unmasked rows' sampled tokens."""
    model, expected, stored = tiny_models.load_model(folder), [], []
    for (prompt, response, mask), row in zip(
        tiny_models.rows(batch), batch.fields[field].rows(), strict=True
    ):
        if row.isfinite().any():
            expected.append(tiny_models.logprobs(model, prompt, response, temperature)[mask])
            stored.append(row[mask])
    torch.testing.assert_close(torch.cat(stored), torch.cat(expected), atol=1e-4, rtol=0)
    return torch.cat(expected)


@pytest.mark.parametrize(
    "has_reference", [pytest.param(False, marks=pytest.mark.long), pytest.param(True, marks=pytest.mark.slow)]
)
def test_a_teacher_of_another_family_and_a_reference_of_its_own(
    ray, model_folder, rollout_file, tmp_path, has_reference
):
    student, teacher, reference = model_folder("llama"), model_folder("qwen3", 1), model_folder("qwen2", 2)
    settings = [
        f"model.path={student}",
        f"rollout={{from_file: {rollout_file}, temperature: 0.7}}",
        f"algorithm={{objective: distill, teacher: {teacher}, reward_weight: 0}}",
        "run.steps=1",
    ]
    if has_reference:
        settings += [f"algorithm.reference={reference}", "algorithm.kl_coef=1e-9", "teacher.pp=2"]
    (step,) = train(tmp_path, *settings)

    batch = next(read_rollouts(tmp_path)).batch
    gains = check_stored(batch, "teacher_logprobs", teacher, 0.7) - check_stored(
        batch, "old_logprobs", student, 0.7
    )
    assert step["actor/teacher_kl"] == pytest.approx(-gains.mean().item(), abs=1e-4)
    assert step["advantage/mean"] == pytest.approx(gains.mean().item(), abs=1e-4)
    if has_reference:
        check_stored(batch, "ref_logprobs", reference, 0.7)

    model, batch = (
        tiny_models.load_model(student),
        batch.select(batch.teacher_logprobs.any() & ~batch.mask_sample),
    )
    sampled = [(tiny_models.logprobs(model, p, r, 0.7)[mask]) for p, r, mask in tiny_models.rows(batch)]
    weights = torch.cat([m.expand(len(row)) for m, row in zip(batch.loss_multiplier, sampled, strict=True)])
    (-(weights * gains * torch.cat(sampled)).sum() / weights.sum()).backward()
    norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in model.parameters()])
    assert step["actor/grad_norm"] == pytest.approx(norm.item(), rel=1e-3)


@pytest.mark.slow
def test_a_teacher_equal_to_the_student_gives_0(ray, live_run, model_folder, tmp_path):
    settings = ["algorithm={objective: distill}", f"algorithm.teacher={model_folder('llama')}", "run.steps=2"]
    validation = f"data.validation={tmp_path / 'prompts.jsonl'}"
    lines = train(tmp_path / "run", *live_run, *settings, "reward.function=null", validation)
    assert [(step["actor/teacher_kl"], step["actor/grad_norm"]) for step in lines[1:]] == [(0, 0)] * 2
    assert not [name for line in lines for name in line if "reward/" in name]


@pytest.mark.slow
def test_a_served_teacher_beside_a_reward(ray, live_run, model_folder, tmp_path, monkeypatch):
    teacher, run = model_folder("qwen3", 1), tmp_path / "run"
    with launched_engines(teacher, tmp_path / "logs", "rollout.max_new_tokens=12") as server:
        settings = [
            *live_run,
            f"algorithm={{objective: distill, teacher: '{server.urls[0]}', reward_weight: 0.5}}",
            "run.steps=2",
        ]
        with pytest.raises(InputError, match=f"wants its API key in {KEY_VARIABLE}"):
            train(run, *settings)
        monkeypatch.setenv(KEY_VARIABLE, server.key)
        renamed = tiny_models.save_model(tmp_path / "renamed", "llama")
        (renamed / "tokenizer.json").write_text(
            (renamed / "tokenizer.json").read_text().replace("w17", "x17")
        )
        with pytest.raises(InputError, match="17 is 'x17' to the model, and 'w17' to the teacher"):
            train(run, *settings, f"model.path={renamed}")
        steps = train(run, *settings)
        with_last_token = [5, tiny_models.VOCAB - 1, 6]
        [served] = TeacherServer(server.urls[0], 60, retries=False).logprobs([[1, 4]], [with_last_token])
        expected = tiny_models.logprobs(tiny_models.load_model(teacher), [1, 4], with_last_token)
        assert served == pytest.approx(expected.tolist(), abs=1e-4)
    with pytest.raises(InputError, match="did not answer"):
        train(tmp_path / "later", *settings)

    for recorded in read_rollouts(run):
        check_stored(recorded.batch, "teacher_logprobs", teacher)
    first = run / "rollouts" / "step_000001.parquet"
    names = ("actor/teacher_kl", "advantage/mean", "advantage/std", "reward/mean")
    replayed = replay_rollouts(first).metrics
    assert [replayed[name] for name in names] == pytest.approx([steps[0][name] for name in names])
    alone = replay_rollouts(first, ["algorithm.reward_weight=0"]).metrics
    assert alone["advantage/mean"] == pytest.approx(-alone["actor/teacher_kl"])
    assert alone["advantage/std"] != replayed["advantage/std"]
