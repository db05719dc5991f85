"""Fails a run at every phase, in every way, and checks that nothing is lost.

The workers are scripted: see scripted_run.py. The faults are real: each run has a process of its own, which
gets the signal, or a limit of 0 bytes on the size of its files as its full disk.
"""

import functools
import itertools
import math
import multiprocessing
import os
import random
import resource
import signal
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import pytest

from megarl.batch.rollout_files import read_rollouts
from megarl.data import PromptCursor
from megarl.errors import RunError
from megarl.metrics.loggers import read_metrics
from megarl.runs.checkpoints import checkpoints_by_step, read_state
from megarl.utils.files import by_step
from tests.support.scripted_run import PROMPTS, PROMPTS_PER_STEP, STEPS, ScriptedRun, configure, weights_of

pytestmark = pytest.mark.xdist_group("faults")

PHASES = ["generation", "grading", "update", "save", "commit", "prune", "sync", "validation", "logging"]
FAULTS = ["error", "ctrl-c", "sigterm", "kill", "full-disk"]
SIGNALS = {
    "ctrl-c": [signal.SIGINT],
    "ctrl-c twice": [signal.SIGINT, signal.SIGINT],
    "sigterm": [signal.SIGTERM],
    "kill": [signal.SIGKILL],
}
PRUNING = "checkpoint.keep_last=1"
SCHEDULES = {
    "streamed": (PRUNING,),
    "colocated": (PRUNING, "cluster.colocate=true", "actor.stream_update=false"),
    "asynchronous": (PRUNING, "rollout.max_staleness=2", "rollout.order=ready"),
}
SEED = 0


@dataclass
class Outcome:
    status: int
    news: list  # from the run's process, as tuples

    def last(self, kind):
        return max((value for own_kind, value in self.news if own_kind == kind), default=0)


def strike(fault):
    if fault == "error":
        raise RunError("the injected fault")
    if fault == "full-disk":
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
    else:
        for number in SIGNALS[fault]:
            signal.raise_signal(number)


def train_until_fault(run, schedule, phase, occurrence, fault, pipe):
    """In a process of its own. Exits as the command would."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.stdout = sys.stderr = Path(os.devnull).open("w")  # noqa: SIM115
    seen = Counter()

    def on_event(now):
        seen[now] += 1
        pipe.send(("event", now))
        if (now, seen[now]) == (phase, occurrence):
            pipe.send(("struck", 1))
            strike(fault)

    scripted = ScriptedRun(
        configure(run, *SCHEDULES[schedule]), SEED, on_event, lambda *news: pipe.send(news)
    )
    scripted.watch_files()
    try:
        sys.exit(0 if scripted.train() == STEPS else 143)
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        pipe.send(("error", repr(error)))
        sys.exit(1)


def run_in_a_process(run, schedule, phase=None, occurrence=0, fault=None):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "pandas"])  # pyarrow would import it in each
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(
        target=train_until_fault, args=(run, schedule, phase, occurrence, fault, sender)
    )
    process.start()
    sender.close()
    news = []
    try:
        while True:
            news.append(receiver.recv())
    except EOFError:
        process.join()
    return Outcome(process.exitcode, news)


@functools.cache
def events_of(schedule):
    """How often an unbroken run comes to each phase."""
    with tempfile.TemporaryDirectory() as run:
        outcome = run_in_a_process(Path(run), schedule)
        assert outcome.status == 0, outcome.news[-1]
        check_finished(Path(run), schedule)
    return Counter(phase for kind, phase in outcome.news if kind == "event")


def trained_groups(run):
    return {rollouts.step: rollouts.batch.group.unique().tolist() for rollouts in read_rollouts(run)}


def check_after_fault(run, outcome, phase, fault):
    checkpoints, updated = checkpoints_by_step(run), outcome.last("updated")
    newest = max(checkpoints, default=0)
    assert outcome.last("struck")
    statuses = {"ctrl-c": (130, 0), "sigterm": (143, 0, -signal.SIGTERM), "kill": (-signal.SIGKILL,)}
    assert outcome.status in statuses.get(fault, (1, 2, 0)), outcome.news[-1]

    assert newest == outcome.last("saved"), "the newest save that the ranks finished is there"
    trainers_failed = fault == "error" and phase in ("update", "save", "commit")
    if fault not in ("kill", "full-disk") and not trainers_failed:
        assert newest == updated, "a run that stops with healthy trainers saves first"

    logged = [line["step"] for line in read_metrics(run) if line["step"]]
    assert logged == list(range(1, len(logged) + 1))
    assert len(logged) >= max(newest, updated - 1), "every finished step has its metrics"
    assert set(logged) <= by_step(run / "rollouts", ".parquet").keys() or fault == "full-disk"
    groups = trained_groups(run) if by_step(run / "rollouts", ".parquet") else {}
    assert set(range(1, max(newest + 1, updated))) <= groups.keys(), "and its rollouts"

    for step, checkpoint in checkpoints.items():
        assert read_state(checkpoint)["progress"]["step"] == step
        assert sorted(weights_of(checkpoint)) == sorted(itertools.chain(*map(groups.get, range(1, step + 1))))


def check_finished(run, schedule):
    """Each prompt has trained once, and the folder is that of an unbroken run."""
    assert not list(run.glob("checkpoints/*.partial"))
    trained = weights_of(run / "checkpoints" / f"step_{STEPS:06}")
    assert sorted(trained) == list(range(STEPS * PROMPTS_PER_STEP))
    stream = PromptCursor(PROMPTS, seed=0, shuffle=True)
    recorded = {
        pair
        for rollouts in read_rollouts(run)
        for pair in zip(rollouts.batch.group.tolist(), rollouts.batch.prompt_index.tolist(), strict=True)
    }
    assert recorded == {(place, stream.at(place).index) for place in trained}
    metrics = read_metrics(run)
    assert [line["step"] for line in metrics] == list(range(STEPS + 1))
    assert all({"reward/mean", "actor/loss"} <= line.keys() for line in metrics[1:])
    validated = [line["step"] for line in metrics if "val/reward/mean" in line]
    assert validated == list(by_step(run / "validation", ".parquet")) == [0, 2, 4, STEPS]


def fail_and_resume(run, schedule, phase, occurrence, fault):
    try:
        check_after_fault(run, run_in_a_process(run, schedule, phase, occurrence, fault), phase, fault)
        assert ScriptedRun(configure(run, *SCHEDULES[schedule]), SEED + 1).train() == STEPS
        check_finished(run, schedule)
    except BaseException as error:
        error.add_note(f"{schedule}: {fault} at {phase} number {occurrence}, in {run}")
        raise


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("phase", PHASES)
def test_a_fault_loses_nothing(tmp_path, phase, fault):
    """Under one schedule at the phase's last occurrence, and under the others at a random one."""
    choices = random.Random(f"{SEED} {phase} {fault}")
    at_the_end = choices.choice(list(SCHEDULES))
    for schedule in SCHEDULES:
        last = events_of(schedule)[phase]
        occurrence = last if schedule == at_the_end else choices.randint(1, last)
        fail_and_resume(tmp_path / schedule, schedule, phase, occurrence, fault)


def test_a_second_ctrl_c_does_not_wait_for_a_save(tmp_path):
    outcome = run_in_a_process(tmp_path, "colocated", "sync", 1, "ctrl-c twice")
    assert (outcome.status, outcome.last("updated"), checkpoints_by_step(tmp_path)) == (130, 1, {})


def test_the_weights_are_saved_even_if_their_steps_rollouts_cannot_be(tmp_path, caplog):
    (tmp_path / "rollouts" / ".step_000003.parquet.partial").mkdir(parents=True)  # in the way of the file
    with pytest.raises(RunError):
        ScriptedRun(configure(tmp_path)).train()
    assert list(checkpoints_by_step(tmp_path)) == [2, 3] and read_metrics(tmp_path)[-1]["step"] == 3
    assert "the rollouts of step 3 could not be written" in caplog.text


def test_a_last_validation_that_fails_costs_nothing_and_is_made_up_for(tmp_path):
    failing = ScriptedRun(configure(tmp_path, "checkpoint.every=50", "validation.before_training=false"))
    failing.validation_reward = lambda step: math.nan if step == STEPS else 1.0
    with pytest.raises(RunError, match="1 of 1 gradings failed"):
        failing.train()
    assert list(checkpoints_by_step(tmp_path)) == [STEPS]
    before = read_metrics(tmp_path)[-1]
    assert before["step"] == STEPS and "val/reward/mean" not in before
    assert ScriptedRun(failing.config).train() == STEPS
    assert read_metrics(tmp_path)[-1].items() >= (before | {"val/reward/mean": 1}).items()


def test_a_run_that_diverges_saves_nothing_more(tmp_path):
    scripted = ScriptedRun(configure(tmp_path, PRUNING, "run.steps=9"))
    scripted.grad_norm = lambda step: 1.0 if step <= 4 else math.nan
    with pytest.raises(RunError, match="not finite in 3 steps"):
        scripted.train()
    assert max(checkpoints_by_step(tmp_path)) == 6 and read_metrics(tmp_path)[-1]["step"] == 7


@pytest.mark.slow
@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("phase", PHASES)
def test_a_fault_at_any_time_loses_nothing(tmp_path, phase, fault, schedule):
    for occurrence in range(1, events_of(schedule)[phase] + 1):
        fail_and_resume(tmp_path / str(occurrence), schedule, phase, occurrence, fault)
