import contextlib
import copy
import functools
import json
import pkgutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from megarl.algorithms import add_advantages, apply_mask
from megarl.batch.rollout_files import read_rollouts
from megarl.cluster.nodes import Nodes
from megarl.cluster.placement import place
from megarl.cluster.runtime import ray_session
from megarl.cluster.worker_group import WorkerGroup
from megarl.config import load_config
from megarl.controller.trainer_group import TrainerGroup
from megarl.engines.fleet import Engines
from tests import models
from tests.workers.command import Command

ROOT = Path(__file__).parents[2]
ON_CPU = ["model.dtype=float32", "cluster.gpus_per_node=0", "cluster.timeout=300"]
# Fixtures that take long to start, and the group of tests that one process runs to share each.
GROUPS = {
    "_ranks": "ranks",
    "engines": "ranks",
    "_gpu_ranks": "gpu-ranks",
    "sglang": "sglang",
    "verdicts": "verdicts",
    "parser": "parser",
}


def pytest_collection_modifyitems(items):
    for item in items:
        if groups := [group for fixture, group in GROUPS.items() if fixture in item.fixturenames]:
            item.add_marker(pytest.mark.xdist_group(groups[0]))


@pytest.fixture(scope="session")
def ray():
    with ray_session(None):
        yield


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    @functools.cache
    def make(kind, seed=0, **changes):
        return models.save_model(tmp_path_factory.mktemp(kind), kind, seed, **changes)

    return make


@pytest.fixture(scope="session")
def rollout_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("rollouts") / "rows.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in models.random_rows()))
    return path


@pytest.fixture(scope="session")
def batch(rollout_file):
    config = load_config(None, ["mask.overlong_filtering=true"])
    return add_advantages(apply_mask(next(read_rollouts(rollout_file)).batch, config), config)


class NamingGroup(WorkerGroup):
    """Takes methods by name too: importing the tests' own ranks would bring Megatron into this process."""

    def submit(self, rank, method, /, *args, **kwargs):
        named = SimpleNamespace(__name__=method) if isinstance(method, str) else method
        return super().submit(rank, named, *args, **kwargs)

    def build_all(self, path, *args):
        self.wait([self.build(rank, lambda: pkgutil.resolve_name(path)(*args)) for rank in range(len(self))])


class Ranks:
    """Four Megatron ranks. After a failure, which may leave some in a collective, they are replaced."""

    def __init__(self, logs, rank_class="tests.workers.rank:ReusableRank"):
        self._logs, self._rank_class, self._pool = logs, rank_class, None

    def pool(self):
        if self._pool is None:
            env = {"PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": "", "MALLOC_MMAP_THRESHOLD_": "65536"}
            self._pool = NamingGroup("rank", [{"runtime_env": {"env_vars": env}}] * 4, self._logs, 120)
            self._pool.build_all(self._rank_class, 0)
        return self._pool

    def start(self, folder, *overrides, role="actor"):
        config = load_config(None, [f"model.path={folder}", *ON_CPU, *overrides])
        self.pool().call("reset")
        layout, workers = config.trainers[role], copy.copy(self._pool)
        workers._actors = workers._actors[: layout.replica_size * (layout.dp or 1)]
        trainer = TrainerGroup(config, role, workers)
        trainer.start([folder] * len(workers))
        return trainer

    def discard(self):
        if self._pool:
            self._pool.stop()
        self._pool = None


@pytest.fixture(scope="session")
def _ranks(ray, tmp_path_factory):
    return Ranks(tmp_path_factory.mktemp("logs"))


@pytest.fixture
def ranks(_ranks, request):
    yield from discarded_on_failure(_ranks, request)


def discarded_on_failure(ranks, request):
    failures = request.session.testsfailed
    yield ranks
    if request.session.testsfailed > failures:
        ranks.discard()


@pytest.fixture
def command(tmp_path):
    started = []

    def start(*overrides, **options):
        started.append(Command(tmp_path, *ON_CPU, *overrides, **options))
        return started[-1]

    yield start
    for each in started:
        each.process.kill()


@pytest.fixture
def live_run(model_folder, tmp_path):
    """The settings of a small run with an engine, in which every step changes the weights a lot."""
    return [
        f"model.path={model_folder('llama')}",
        f"data.train={write_prompts(tmp_path / 'prompts.jsonl')}",
        f"reward.function={ROOT}/tests/workers/plugins.py:flagging_reward",
        "rollout={prompts_per_step: 2, max_new_tokens: 12}",
        "actor.lr=3e-3",
        "algorithm.entropy_coef=0.1",
    ]


def weights_of(trainer):
    """All weights under their Hugging Face names, after checking that replicas agree."""
    weights = {}
    for of_rank in trainer.workers.call("weights"):
        for name, array in of_rank.items():
            assert torch.equal(weights.setdefault(name, torch.tensor(array)), torch.tensor(array)), name
    return weights


def layout_keys(layout, role="actor"):
    return [f"{role}.{setting}" for setting in layout.split()]


@contextlib.contextmanager
def launched_engines(folder, logs, *overrides, for_training=False):
    """Those for training start empty, unless they are to take adapters."""
    config = load_config(None, [f"model.path={folder}", *ON_CPU, *overrides])
    empty = for_training and not config.actor.lora_rank
    nodes = Nodes(config, place(config, 0, train=for_training), logs, engines_start_empty=empty)
    nodes.start()
    engines = Engines(config, nodes, first_step=0)
    try:
        engines.wait_until_ready()
        yield engines
    finally:
        engines.stop()
        nodes.stop()


def pass_preflight(recipe, tokenizer, folder, *overrides):
    """The finished command, and its `--out`."""
    prompts, out = write_prompts(folder / "prompts.jsonl"), folder / "out"
    settings = [
        f"data={{train: {prompts}, validation: {prompts}}}",
        f"reward.function={ROOT}/tests/workers/plugins.py:flagging_reward",
        *overrides,
    ]
    options = ["--tokenizer", tokenizer, "--out", out]
    command = [sys.executable, "-m", "megarl", "preflight", recipe, *settings, *options]
    result = subprocess.run(command, capture_output=True, text=True, timeout=1200)
    assert result.returncode == 0, result.stdout + result.stderr
    return result, out


def read_metrics(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def write_prompts(path, count=12):
    rows = [{"prompt": f"w{4 + i} w{20 + i} w{5 + i % 3}", "answer": i} for i in range(count)]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
