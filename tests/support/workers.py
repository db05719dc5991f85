"""Real Megatron ranks and SGLang engines for the tests, and small runs on them."""

import copy
import json
import pkgutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import torch

from megarl.cluster.worker_group import WorkerGroup
from megarl.config import load_config
from megarl.controller.trainer_group import TrainerGroup
from tools.benchmarks.engines import running_engines

ROOT = Path(__file__).parents[2]
ON_CPU = ["model.dtype=float32", "cluster.gpus_per_node=0", "cluster.timeout=300"]


class CallByNameGroup(WorkerGroup):
    """Takes methods by name too: importing the tests' own ranks would bring Megatron into this process."""

    def submit(self, rank, method, /, *args, **kwargs):
        named = SimpleNamespace(__name__=method) if isinstance(method, str) else method
        return super().submit(rank, named, *args, **kwargs)

    def build_all(self, path, *args):
        self.wait([self.build(rank, lambda: pkgutil.resolve_name(path)(*args)) for rank in range(len(self))])


class Ranks:
    """Four Megatron ranks. After a failure, which may leave some in a collective, they are replaced."""

    def __init__(self, logs, rank_class="tests.support.reusable_rank:ReusableRank"):
        self._logs, self._rank_class, self._pool = logs, rank_class, None

    def pool(self):
        if self._pool is None:
            env = {"PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": "", "MALLOC_MMAP_THRESHOLD_": "65536"}
            self._pool = CallByNameGroup("rank", [{"runtime_env": {"env_vars": env}}] * 4, self._logs, 120)
            self._pool.build_all(self._rank_class, 0)
        return self._pool

    def start(self, folder, *overrides, role="actor"):
        config = load_config(None, [f"model.path={folder}", *ON_CPU, *overrides])
        self.pool().call("reset")
        layout, workers = config.trainer(role), copy.copy(self._pool)
        workers._actors = workers._actors[: layout.replica_size * (layout.dp or 1)]
        trainer = TrainerGroup(config, role, workers)
        trainer.start([folder] * len(workers))
        return trainer

    def discard(self):
        if self._pool:
            self._pool.stop()
        self._pool = None


def discarded_on_failure(ranks, request):
    failures = request.session.testsfailed
    yield ranks
    if request.session.testsfailed > failures:
        ranks.discard()


def weights_of(trainer):
    """All weights under their Hugging Face names, after checking that replicas agree."""
    weights = {}
    for of_rank in trainer.workers.call("weights"):
        for name, array in of_rank.items():
            assert torch.equal(weights.setdefault(name, torch.tensor(array)), torch.tensor(array)), name
    return weights


def layout_keys(layout, role="actor"):
    return [f"{role}.{setting}" for setting in layout.split()]


def launched_engines(folder, logs, *overrides, for_training=False):
    config = load_config(None, [f"model.path={folder}", *ON_CPU, *overrides])
    return running_engines(config, logs, for_training=for_training)


def pass_preflight(recipe, tokenizer, folder, *overrides):
    """The finished command, and its `--out`."""
    prompts, out = write_prompts(folder / "prompts.jsonl"), folder / "out"
    settings = [
        f"data={{train: {prompts}, validation: {prompts}}}",
        f"reward.function={ROOT}/tests/support/user_code.py:flagging_reward",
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
