"""Validating several benchmarks, each in its own way, on scripted engines."""

import math

import pytest

from megarl.analysis.samples import summarize_stored_file
from megarl.config import load_config
from megarl.controller.display import Display
from megarl.controller.validation import RolloutValidator
from megarl.data import Prompt
from megarl.engines.length_limits import prompt_limits
from megarl.errors import InputError
from megarl.rollout.schedule.dispatcher import Dispatcher
from tests.support.virtual_engines import VirtualEngines

TASKS = """tasks={
  math: {data: {train: m.jsonl, validation: m.jsonl}},
  aime: {weight: 0, data: {validation: a.jsonl},
         validation: {samples_per_prompt: 4, temperature: 0.6, max_new_tokens: 3000}}
}"""


class Engines(VirtualEngines):
    """A prompt's `right` says how many of its samples are."""

    def __init__(self):
        self.jobs = []
        super().__init__(1, lambda job: [1], self.rewards)

    def rewards(self, job):
        return [float(sample < job.prompt.extra_info["right"]) for sample in range(job.samples)]

    def _group(self, job):
        self.jobs.append(job)
        fields = {"task": [job.prompt.task], "data_source": [job.prompt.data_source]}
        return super()._group(job).replace(**{name: value * job.samples for name, value in fields.items()})


def validate(tmp_path, rows, *settings):
    """Each row is (task, data source, text, right samples)."""
    prompts = [
        Prompt([{"role": "user", "content": text}], "1", source, {"right": right}, index=index, task=task)
        for index, (task, source, text, right) in enumerate(rows)
    ]
    config, engines = load_config(None, [f"run.dir={tmp_path}", *settings]), Engines()
    dispatcher = Dispatcher(engines, lambda: None, timeout=99, clock=lambda: engines.now)
    return RolloutValidator(config, prompts, dispatcher).validate(0), engines.jobs


def test_each_task_has_its_own_samples_temperature_and_cap(tmp_path, capsys):
    rows = [("aime", "aime", "a", 1), ("math", "math", "b", 1), ("math", "math", "c", 1)]
    metrics, jobs = validate(tmp_path, rows, TASKS, "validation.temperature=0")
    assert [(job.samples, job.sampling.temperature) for job in jobs] == [(4, 0.6), (1, 0), (1, 0)]
    assert metrics["val/reward/mean"] == pytest.approx((0.25 + 1 + 1) / 3)
    assert (
        metrics["task/aime/val/pass@4"] == 1 and not {"val/pass@4", "task/math/val/pass@1"} & metrics.keys()
    )
    Display().validation(0, metrics)
    headings = [line.partition(":")[0] for line in capsys.readouterr().out.splitlines()]
    assert headings == [f"validation at step 0{subset}" for subset in ("", ", aime", ", math")]

    config = load_config(None, [TASKS])
    assert prompt_limits(config, 4000, "the model")[1] == {"aime": 1000}
    with pytest.raises(InputError, match=r"tasks\.aime\.validation\.max_new_tokens: 3000"):
        prompt_limits(config, 2000, "the model")
    with pytest.raises(InputError, match=r"tasks\.aime\.validation\.every: all tasks share it"):
        load_config(None, [TASKS, "tasks.aime.validation.every=2"])


def test_identical_rows_are_one_problem(tmp_path, capsys):
    aime = [
        ("", "org/aime", text, right)
        for text, right in zip("abababab", [1, 0, 0, 0, 0, 0, 0, 0], strict=True)
    ]
    metrics, _ = validate(tmp_path, [*aime, ("", "math", "a", 1), ("", "math", "c", 0)])
    for k in (1, 2, 4):
        assert metrics[f"val/org/aime/pass@{k}"] == pytest.approx((1 - math.comb(3, k) / math.comb(4, k)) / 2)
    stored = summarize_stored_file(tmp_path / "validation" / "step_000000.parquet", "difficulty")
    assert len(stored) == 10 and len({sample.prompt_id for sample in stored}) == 4  # as intervals count them

    Display().validation(0, metrics)
    assert capsys.readouterr().out.splitlines()[1:] == [
        "validation at step 0, math: reward 0.500, truncated_fraction 0.000",
        "validation at step 0, org/aime: reward 0.125, truncated_fraction 0.000, pass@1 0.125, pass@2 0.250, "
        "pass@4 0.500",
    ]


def test_under_an_environment_rows_with_other_columns_are_other_problems(tmp_path):
    rows = [("", "game", "play", 1), ("", "game", "play", 0)]
    assert validate(tmp_path, rows)[0]["val/pass@2"] == 1
    assert "val/pass@2" not in validate(tmp_path, rows, "rollout.environment=mine:Game")[0]
