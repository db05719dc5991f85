"""Validation from the controller to the rollout worker, with a scripted engine and without Ray's store."""

from types import SimpleNamespace

import pytest

from megarl.batch.rollout_files import read_rollouts
from megarl.controller import runs
from megarl.controller.validation import RolloutValidator
from megarl.engines.generation_client import SamplingParams
from megarl.errors import InputError
from megarl.rollout.schedule.dispatcher import RolloutJob
from megarl.workers import rollout_worker
from megarl.workers.rollout_worker import RolloutWorker
from tests.rollout.test_groups import sampled_turn, save_tokenizer, user_prompt
from tests.support.stored_runs import configure


async def fill_the_room(input_ids, room, stop=(), images=()):
    return sampled_turn("a " * room, truncated=True)


def test_validation_has_its_own_cap_and_keeps_its_samples(tmp_path, monkeypatch):
    def run(job):
        worker.submit({0: job})
        return SimpleNamespace(group=worker.collect(60).groups[0])

    save_tokenizer(tmp_path)
    client = SimpleNamespace(for_group=lambda *_: fill_the_room)
    monkeypatch.setattr(rollout_worker, "EngineClient", lambda *_, **__: client)
    monkeypatch.setattr(rollout_worker, "store_batch", lambda batch: batch)
    caps = ["rollout.max_new_tokens=3", "validation.max_new_tokens=20"]
    reward = tmp_path / "reward.py"
    reward.write_text("def f(solution_strs, step, is_validation): return [step + 100 * is_validation]")
    settings = ["data.validation=arithmetic:validation", f"reward.function={reward}:f", *caps]
    config = configure(tmp_path / "run", *settings)
    worker = RolloutWorker(config, tmp_path, "", "")
    worker.limit_prompts({"": 30}, 100, {"": 10})
    short, long = user_prompt("q", ground_truth="4"), user_prompt("q" * 10)

    trained = run(RolloutJob(0, long, 1, SamplingParams(1.0, 1.0, []), step=5)).group
    assert (trained.response_ids.lengths.tolist(), trained.reward.tolist()) == ([3], [5])
    dispatcher = SimpleNamespace(submit=lambda jobs: map(run, jobs))
    metrics = RolloutValidator(config, [short, long], dispatcher).validate(7)
    assert (metrics["val/response_length"], metrics["val/looping_fraction"]) == (20, 1)
    [kept] = read_rollouts(tmp_path / "run" / "validation" / "step_000007.parquet")
    assert (kept.step, kept.batch.response_text, kept.batch.ground_truth) == (7, ["a" * 20, ""], ['"4"', ""])
    assert kept.batch.reward[0] == 107


def test_eval_refuses_a_bad_file_before_it_samples(tmp_path):
    (tmp_path / "file").touch()
    for out, message in (("samples.jsonl", "ends in .parquet"), ("file/samples.parquet", "cannot write")):
        with pytest.raises(InputError, match=f"--out: .*{message}"):
            runs.evaluate(configure(tmp_path), tmp_path / out)
