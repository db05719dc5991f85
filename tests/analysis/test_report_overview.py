"""The answers at the top of the report, and its choice of samples, read from the page's data."""

import json
import re

import numpy as np
import pytest

from megarl.analysis import report
from megarl.analysis.finding_runs import record_arms
from megarl.analysis.report.arms import short_names
from megarl.metrics.loggers import MetricsLog
from tests.support.stored_runs import configure, samples, store_run


def page_data(*paths, out, **options):
    report.write_report(paths, out / "report.html", **options)
    return json.loads(re.search(rb'id="data">(.*?)</script>', (out / "report.html").read_bytes())[1])


def headlines(*paths, out, **options):
    return [answer["headline"] for answer in page_data(*paths, out=out, **options)["overview"]["answers"]]


def log_run(folder, metric, corners, steps=100):
    """Logs a noisy line through the corners."""
    line = np.interp(np.linspace(0, 1, steps), np.linspace(0, 1, len(corners)), corners)
    log = MetricsLog(configure(folder))
    for step, value in enumerate(line + np.random.default_rng(0).normal(0, 0.05, steps), 1):
        log.write(step, {metric: float(value)})
    return folder


@pytest.mark.parametrize(
    ("metric", "corners", "steps", "headline"),
    [
        ("reward/mean", [0.2, 0.6], 100, "Reward rose"),
        ("reward/mean", [0.2, 0.6, 0.6, 0.6], 100, "Reward rose"),
        ("reward/mean", [0.6, 0.2], 100, "Reward fell"),
        ("reward/mean", [0.2, 0.8, 0.5], 100, "Reward rose, then fell"),
        ("reward/mean", [0.4, 0.4], 100, "Reward shows no clear change"),
        ("reward/mean", [0.2, 0.6], 4, "Too early to tell"),
        ("actor/loss", [2, 1], 100, "The loss fell"),
    ],
)
def test_a_trend_is_stated_only_if_it_is_clear(tmp_path, metric, corners, steps, headline):
    assert headlines(log_run(tmp_path / "run", metric, corners, steps), out=tmp_path)[0] == headline


def test_the_first_arm_of_a_sweep_is_the_baseline_and_a_lead_must_be_clear(tmp_path):
    sweep = tmp_path / "sweep"
    for arm, right in (("plain", 10), ("close", 11), ("better", 18)):
        held_out = samples([(None, [(prompt < right, 2)]) for prompt in range(20)])
        store_run(sweep / arm / "seed-0", samples([(None, [(1, 2), (0, 2)])]), validation=held_out)
    record_arms([sweep / "plain", sweep / "close"])
    rows = page_data(sweep, out=tmp_path)["overview"]["rows"]
    assert [rows[0]["validation"][end] for end in ("first", "last")] == [None, 0.5]  # validated only once
    assert [row["name"] for row in rows] == ["plain", "close", "better"]
    assert [row["difference"]["value"] for row in rows[1:]] == pytest.approx([0.05, 0.4])
    assert headlines(sweep, out=tmp_path)[2] == "better beats the baseline"
    assert headlines(sweep, out=tmp_path, baseline="better")[2] == "better, the baseline"
    assert headlines(sweep / "plain", sweep / "close", out=tmp_path)[2] == "None is clearly ahead"


@pytest.mark.parametrize("source", ["", "rollouts"])
def test_all_samples_are_shown_if_they_fit_and_one_of_each_kind_if_none_does(tmp_path, monkeypatch, source):
    texts = [f"{n}{'x' * 3000}" for n in range(40)]
    answers = [json.dumps("y" * 20_000)] + [""] * 39  # as a run stores a long one
    batch = samples(
        [(None, [(1, 2)] * 38 + [(0, 8), (float("nan"), 2)])], response_text=texts, ground_truth=answers
    )
    run = store_run(tmp_path / "run", batch, steps=3) / source

    def cards():
        return page_data(run, out=tmp_path)["runs"][0]["splits"]["training"]["cards"]

    assert [card["parts"][1]["text"] for card in cards()] == texts * 3
    assert {card["ground_truth"] for card in cards()} == {"y" * 4000 + " [... 20,000 characters in all]"}
    monkeypatch.setattr(report, "_PAGE_SAMPLE_BYTES", 100)
    assert [card["parts"][1]["text"] for card in cards()] == [texts[0], texts[38], texts[39]]


def test_one_huge_sample_does_not_push_out_the_others(tmp_path, monkeypatch):
    monkeypatch.setattr(report, "_PAGE_SAMPLE_BYTES", 50_000)
    texts = ["x" * 100_000 if n == 5 else str(n) for n in range(20)]
    run = store_run(tmp_path / "run", samples([(None, [(1, 2)] * 20)], response_text=texts))
    assert len(page_data(run, out=tmp_path)["runs"][0]["splits"]["training"]["cards"]) == 2 * 19


def test_long_names_lose_only_what_they_all_share():
    stem = "qwen2.5-72b-instruct-dapo-math-17k"
    assert short_names([f"{stem}-a-v2", f"{stem}-b-c-v2"]) == ["…a…", "…b-c…"]
    assert short_names([stem, f"{stem}-17k"]) == ["…17k", "…17k-17k"]
    assert short_names(["run-a", "run-b"]) == ["run-a", "run-b"]
