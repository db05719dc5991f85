"""`train` with its real loop, buffer, validation, checkpoints and run folder, and with scripted workers.

Nothing here starts Ray, Megatron or SGLang; tests/e2e/test_drill.py does. A scripted rank's weights are
the list of the groups that it has trained on, so a checkpoint shows what went into it.

Every call to a worker, and every change to the run folder, is announced to `on_event` with its phase.
"""

import contextlib
import json
import math
import random
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from megarl.algorithms import load_objective
from megarl.batch import Batch
from megarl.config import load_config
from megarl.controller import attempt, checkpoint_saver, runs
from megarl.controller.components import Components
from megarl.controller.recorder import Recorder
from megarl.controller.sources.live import LiveSource
from megarl.controller.sources.source import Inputs, ModelInfo, SourceData
from megarl.controller.trainer_group import ForwardOutputs, TrainerGroup
from megarl.controller.validation import RolloutValidator
from megarl.data import Prompt, PromptCursor, fingerprint
from megarl.errors import RunError
from megarl.metrics.engine_metrics import EngineActivity
from megarl.rollout.schedule.buffer import Buffer
from megarl.rollout.schedule.dispatcher import Dispatcher
from megarl.runs.run_folder import RunFolder
from megarl.training.pass_result import PassResult
from megarl.workers.token_worker import TokenWorker

STEPS, PROMPTS_PER_STEP = 5, 3
PROMPTS = [Prompt([], str(index), index=index) for index in range(STEPS * PROMPTS_PER_STEP + 6)]
VALIDATION = [Prompt([], "held out", index=0)]
WEIGHTS = "weights.json"
_FOLDER_PHASES = {"checkpoints": "save", "validation": "validation"}


def configure(run, *overrides):
    settings = [
        f"run={{dir: {run}, steps: {STEPS}}}",
        "model.path=scripted",
        "data={train: scripted, validation: scripted}",
        f"rollout={{prompts_per_step: {PROMPTS_PER_STEP}, samples_per_prompt: 2}}",
        "checkpoint.every=2",
        "validation.every=2",
        "cluster.max_restarts=0",
    ]
    return load_config(None, [*settings, *overrides])


def weights_of(checkpoint):
    return json.loads((checkpoint / "actor" / WEIGHTS).read_text())


class ScriptedRun:
    def __init__(self, config, seed=0, on_event=lambda phase: None, tell=lambda *news: None):
        """`tell` hears of each optimizer step, and of each save that the ranks finish."""
        self.config, self.random, self.tell = config, random.Random(seed), tell
        self.validation_reward = self.grad_norm = lambda step: 1.0
        self._on_event, self._is_announcing = on_event, False
        self.actor = Rank(self)

    def train(self):
        data = SourceData(fingerprint(PROMPTS), 1, {"": PROMPTS}, VALIDATION)
        inputs = Inputs(self.config, ModelInfo(Path(self.config.run.dir, "no model"), None), data)
        with (
            mock.patch.object(runs, "read_inputs", lambda config: inputs),
            mock.patch.object(runs, "_check_plan"),
            mock.patch.object(runs, "ray_session", lambda address: contextlib.nullcontext()),
            mock.patch.object(attempt.Attempt, "_start_workers", lambda *args: self._start_workers(*args)),
            mock.patch.object(
                checkpoint_saver, "time", SimpleNamespace(monotonic=time.monotonic, sleep=self._sleep)
            ),
            mock.patch.object(checkpoint_saver, "_STALL_SECONDS", 0.2),
        ):
            return runs.train(self.config)

    def watch_files(self):
        """For the rest of this process: an audit hook cannot be removed."""
        sys.addaudithook(self._audit)

    def event(self, phase):
        if not self._is_announcing:
            self._is_announcing = True
            try:
                self.actor.write_on()
                self._on_event(phase)
            finally:
                self._is_announcing = False

    def _sleep(self, seconds):
        self.event("waiting")

    def _audit(self, name, args):
        if name not in ("open", "os.mkdir", "os.rename", "shutil.rmtree") or isinstance(args[0], int):
            return
        path, run = Path(str(args[0])), Path(self.config.run.dir)
        if path == run or not path.is_relative_to(run) or (name == "open" and args[1] == "r"):
            return
        phase = _FOLDER_PHASES.get(path.relative_to(run).parts[0], "logging")
        if phase == "save" and path.parent.name == "checkpoints":
            is_committed = not path.suffix
            if name == "os.rename":
                phase = "prune" if is_committed else "commit"
            elif name == "shutil.rmtree" and path.exists():
                phase = "prune"
        self.event(phase)

    def _start_workers(self, attempt, startup):
        config, progress, checkpoint = startup.config, attempt.start.progress, attempt.start.checkpoint
        self.actor = Rank(self, weights_of(checkpoint) if checkpoint else [], progress.step)
        samplers = Samplers(self, progress.weight_version)
        startup.worker_stack.callback(self.actor.stop)
        startup.engine_stack.callback(samplers.stop)
        dispatcher = Dispatcher(samplers, lambda: None, timeout=60)
        cursors = {"": PromptCursor(PROMPTS, config.run.seed, shuffle=True)}
        buffer = Buffer(config, cursors, dispatcher, progress.positions)
        validator = RolloutValidator(config, VALIDATION, dispatcher)
        source = LiveSource(config, buffer, samplers, mock.Mock(), samplers, validator)
        tokens = Workers(TokenWorker(config, RunFolder(config).write_rollouts))
        actor = Trainer(config, "actor", Workers(self.actor), buffer.poll)
        return Components(source, load_objective(config), [actor], tokens, Recorder(tokens))


class Workers:
    """A group of one worker, which does a call when it is waited for."""

    def __init__(self, hosted):
        self.hosted, self._has_failed = hosted, False

    def submit_all(self, method, *args):
        return [lambda: getattr(self.hosted, method.__name__)(*args)]

    def wait(self, calls):
        try:
            return [call() for call in calls]
        except Exception as error:
            self._has_failed = True
            raise RunError(f"a worker failed: {error!r}") from error

    def call(self, method, *args):
        return self.wait(self.submit_all(method, *args))

    def is_healthy(self):
        return not self._has_failed


class Trainer(TrainerGroup):
    def run(self, method, batch, rows, /, *args):
        self.while_waiting()
        norm = self.workers.call(method, batch.group[rows].unique().tolist())[0]
        return ForwardOutputs.unknown(batch), [
            PassResult(1, 1, 1, time.time(), 1, [], {"loss": 0.0}, grad_norm=norm)
        ]


class Rank:
    """Its save goes on beside all else, and ends after a random number of events."""

    def __init__(self, run, weights=(), step=0):
        self._run, self.weights, self.step, self._gradient = run, list(weights), step, []
        self._save, self._events_left, self._error = None, 0, None
        self.is_offloaded = run.config.cluster.colocate

    def accumulate(self, groups):
        self._run.event("update")
        self._gradient += groups

    def update(self, groups):
        self.accumulate(groups)
        self.weights, self._gradient, self.step = self.weights + self._gradient, [], self.step + 1
        self._run.tell("updated", self.step)
        self._run.event("update")
        return self._run.grad_norm(self.step)

    def begin_save(self, folder):
        self._run.event("save")
        assert not self.is_offloaded, "the engines hold the memory that a save needs"
        self._save = folder, list(self.weights), self.step
        self._events_left = self._run.random.choice([1, 3, 10, 100])

    def write_on(self):
        self._events_left -= 1
        if self._save and self._events_left <= 0:
            (folder, weights, step), self._save = self._save, None
            try:
                (folder / WEIGHTS).write_text(json.dumps(weights))
                (folder / ".metadata").touch()
            except OSError as error:
                self._error = error
            else:
                self._run.tell("saved", step)

    def is_written(self):
        self._run.event("commit")
        return self._save is None

    def finish_save(self):
        self._events_left = 0
        self._run.event("commit")
        if self._error:
            raise self._error

    def stop(self):
        self._save = None


class Samplers:
    """The engines, their rollout workers and the weight sync. Groups finish in a random order."""

    bytes_sent = 0

    def __init__(self, run, version):
        self._run, self._version, self._jobs = run, version, {}

    def __len__(self):
        return 1

    def submit(self, by_engine):
        self._event("generation", by_engine[0].values())
        self._jobs |= {ticket: (job, self._version) for ticket, job in by_engine[0].items()}

    def cancel(self, by_engine):
        for ticket in by_engine[0]:
            del self._jobs[ticket]

    def collect(self, seconds):
        if not self._jobs or (not seconds and self._run.random.random() < 0.5):
            return {}
        ticket = self._run.random.choice(sorted(self._jobs))
        job, version = self._jobs.pop(ticket)
        self._event("grading", [job])
        rewards = [self._run.validation_reward(self._run.actor.step)] if job.is_validation else [0.0, 1.0]
        group = Batch(
            group=[job.group] * job.samples,
            prompt_index=[job.prompt.index] * job.samples,
            prompt_ids=[[1]] * job.samples,
            response_ids=[[2]] * job.samples,
            weight_version=[version] * job.samples,
            reward=rewards,
            error=["it raised" if math.isnan(reward) else "" for reward in rewards],
        )
        return {ticket: group}

    def report_loads(self):
        return {}

    def take_activities(self):
        return [EngineActivity()]

    def release_engine_memory(self):
        self._run.actor.is_offloaded = False

    def update_weights(self, version, changed):
        self._run.event("sync")
        self._version, self._run.actor.is_offloaded = version, self._run.config.cluster.colocate
        self._run.event("sync")

    def stop(self):
        self._run.actor.is_offloaded = False

    def _event(self, phase, jobs):
        self._run.event("validation" if any(job.is_validation for job in jobs) else phase)
