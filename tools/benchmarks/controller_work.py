"""Measures the controller's CPU time and memory in a step with a large batch.

The real loop runs in this process, with the real token worker. A scripted Ray worker stands in for the
rollout workers, storing made-up groups, and for the actor's ranks, returning made-up outputs.
"""

import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import psutil
import torch

from megarl.algorithms import load_objective
from megarl.batch import Batch, Ragged
from megarl.batch.remote_fields import RemoteRagged
from megarl.cluster.object_store import store_batch
from megarl.cluster.worker_group import WorkerGroup
from megarl.config import load_config
from megarl.controller.checkpoint_saver import CheckpointSaver
from megarl.controller.components import Components
from megarl.controller.loop import Loop
from megarl.controller.recorder import Recorder
from megarl.controller.rollout_workers import RolloutWorkers
from megarl.controller.signals import StopSignals
from megarl.controller.sources.live import LiveSource
from megarl.controller.trainer_group import TrainerGroup
from megarl.data import Prompt, PromptCursor
from megarl.engines.cache_load import LoadReport
from megarl.engines.engine_group import EngineGroup
from megarl.metrics.engine_metrics import EngineActivity
from megarl.metrics.loggers import MetricsLog
from megarl.rollout.schedule.buffer import Buffer
from megarl.rollout.schedule.dispatcher import Dispatcher, RolloutJob
from megarl.runs.checkpoints import Progress
from megarl.runs.run_folder import RunFolder
from megarl.sync.weight_sync import WeightSync
from megarl.training.pass_result import PassResult
from megarl.workers.rollout_worker import FinishedGroups
from megarl.workers.token_worker import TokenWorker
from megarl.workers.trainer_worker import RankReport, ReplicaBatch

GROUPS = 128
SAMPLES = 16
PROMPT_TOKENS = 512
EXPERTS_PER_TOKEN = 94 * 8  # Qwen3-235B's layers, times the experts that each one picks
REPLICAS = 32


class ScriptedWorker:
    """Stands in for a rollout worker and for every rank of the actor."""

    def __init__(self, tokens: int) -> None:
        self._tokens = tokens
        self._jobs: dict[int, RolloutJob] = {}

    def report_load(self) -> LoadReport:
        return LoadReport([], {})

    def take_activity(self) -> EngineActivity:
        return EngineActivity()

    def submit(self, jobs: dict[int, RolloutJob]) -> None:
        self._jobs |= jobs

    def collect(self, seconds: float) -> FinishedGroups:
        if not self._jobs:
            time.sleep(0.05)
            return FinishedGroups({}, [])
        ticket, job = self._jobs.popitem()
        group = Batch(
            group=[job.group] * SAMPLES,
            prompt_ids=torch.randint(10**5, (1, PROMPT_TOKENS)).expand(SAMPLES, -1),
            response_ids=torch.randint(10**5, (SAMPLES, self._tokens - PROMPT_TOKENS)),
            logprobs=-torch.rand(SAMPLES, self._tokens - PROMPT_TOKENS),
            routed_experts=Ragged.from_rows([[0]] * SAMPLES, torch.int16),
            response_text=["word " * self._tokens] * SAMPLES,
            reward=torch.rand(SAMPLES),
            weight_version=[job.group // GROUPS] * SAMPLES,
        )
        stored = store_batch(group)
        # A step's routed experts would take 31 GB, so only their lengths are real. Reading them fails.
        assert isinstance(stored.routed_experts, RemoteRagged)
        lengths = torch.full((SAMPLES,), self._tokens * EXPERTS_PER_TOKEN)
        experts = RemoteRagged(stored.routed_experts.refs, lengths, torch.int16)
        return FinishedGroups({ticket: stored.replace(routed_experts=experts)}, [])

    def update(self, shard: ReplicaBatch, lr: float) -> RankReport:
        microbatches = [shard.rows.select(rows) for rows in torch.arange(len(shard.rows)).split(shard.sizes)]
        outputs = [np.zeros(int(batch.response_mask.sum().sum()), np.float32) for batch in microbatches]
        return RankReport.of(
            microbatches, PassResult(1, 1, 1, time.time(), 1, outputs, {"loss": 0}, grad_norm=1)
        )


def write_nothing(batch: Batch, step: int) -> None:
    """Skips the rollout file, whose cost falls on the token worker and not on the controller."""


def measure(tokens: int, steps: int) -> list[tuple[float, float]]:
    """Returns, for each step after a warm-up, its CPU seconds and the growth of peak memory in MB."""
    with tempfile.TemporaryDirectory() as run:
        sizes = f"rollout={{prompts_per_step: {GROUPS}, samples_per_prompt: {SAMPLES}}}"
        actor = "actor={stream_update: false, max_tokens_per_microbatch: 32768}"
        config = load_config(None, [f"run.dir={run}", "checkpoint.every=0", sizes, actor])
        repository = str(Path(__file__).parents[2])
        env = {"runtime_env": {"env_vars": {"PYTHONPATH": repository, "OMP_NUM_THREADS": "1"}}}
        scripted: WorkerGroup[Any] = WorkerGroup("scripted", [env], Path(run, "logs"), 300)
        token_worker: WorkerGroup[TokenWorker] = WorkerGroup("tokens", [env], Path(run, "logs"), 300)
        building = token_worker.build(0, TokenWorker, config, write_nothing)
        scripted.wait([scripted.build(0, ScriptedWorker, tokens), building])
        ranks: WorkerGroup[Any] = WorkerGroup("actor", [], Path(run, "logs"), 300)
        ranks._actors = scripted._actors * REPLICAS

        nodes = mock.MagicMock()
        engines = mock.create_autospec(EngineGroup, instance=True)
        engines.configure_mock(urls=["scripted"], key="", adapter=None)
        nodes.start_workers.return_value = scripted
        with mock.patch.object(scripted, "build"):
            workers = RolloutWorkers(config, nodes, engines)
        cursor = PromptCursor([Prompt([], "")], seed=0, shuffle=False)
        buffer = Buffer(config, {"": cursor}, Dispatcher(workers, lambda: None, 300), {})
        weight_sync = mock.create_autospec(WeightSync, instance=True, bytes_sent=0)
        source = LiveSource(config, buffer, workers, engines, weight_sync)
        trainers = [TrainerGroup(config, "actor", ranks)]
        components = Components(
            source, load_objective(config), trainers, token_worker, Recorder(token_worker)
        )
        saver = mock.create_autospec(CheckpointSaver, instance=True)
        loop = Loop(
            config, components, RunFolder(config), Progress(), saver, MetricsLog(config), StopSignals()
        )

        before = psutil.Process().memory_info().rss
        readings = []
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        for _ in range(steps + 1):
            start = time.process_time()
            loop.run_step()
            readings.append((time.process_time() - start, (_peak_memory() - before) / 1e6))
        scripted.stop()
        token_worker.stop()
        return readings[1:]


def _peak_memory() -> int:
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
