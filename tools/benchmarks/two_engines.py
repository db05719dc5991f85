"""Times a long tail on two real SGLang engines whose caches fill, and checks the simulation against them.

    python -m tools.benchmarks.two_engines

The dispatcher, the clients and their routers are the real ones. The model is that of `long_tail.py`, so that
each routing gets responses of the same lengths. Nothing is graded or trained.
"""

import asyncio
import math
import os
import random
import statistics
import tempfile
import time
from contextlib import AbstractContextManager
from pathlib import Path

import numpy as np
import scipy.optimize

from megarl.batch import Batch
from megarl.cluster.runtime import ray_session
from megarl.config import load_config
from megarl.data import Prompt
from megarl.engines.cache_load import LoadReport, Move
from megarl.engines.engine_group import EngineGroup
from megarl.engines.generation_client import EngineClient, SamplingParams
from megarl.rollout.schedule.dispatcher import Dispatcher, RolloutJob
from tools.benchmarks import long_tail
from tools.benchmarks.commands import median_and_range
from tools.benchmarks.engines import running_engines
from tools.simulation.engine_pool import Hardware, SimulatedEngines, Workload
from tools.simulation.recipes import log_normal_lengths
from tools.simulation.speed import EngineSpeed

CACHE_TOKENS = 1536
PROMPT_TOKENS = 16
MEDIAN = 80
CAP = 480
GROUPS = 16
SAMPLES = 8
BATCHES = 4
GREEDY = SamplingParams(temperature=0.0, top_p=1.0, stop=[])
# The even batches to which the speed is fitted: responses, tokens of each prompt, tokens of each response.
PROBES = [(1, 16, 200), (1, 1200, 100), (2, 600, 16), (4, 16, 250), (4, 200, 100), (12, 16, 80), (24, 8, 40)]


def lengths_of(job: RolloutJob) -> list[int]:
    return log_normal_lengths(0, job.group, job.samples, MEDIAN, CAP)


def random_tokens(count: int) -> list[int]:
    return random.choices(range(long_tail.VOCAB - 1), k=count)


class RealEngines:
    """Takes the rollout workers' place. Their event loop runs while the dispatcher waits."""

    def __init__(self, engines: EngineGroup, runner: asyncio.Runner, *, is_routed: bool) -> None:
        async def make_clients() -> list[EngineClient]:
            return [EngineClient(url, engines.key) for url in engines.urls]

        self._runner = runner
        self._is_routed = is_routed
        self._running: dict[int, asyncio.Task[Batch]] = {}
        self.clients = runner.run(make_clients())
        if is_routed:
            for engine, client in enumerate(self.clients):
                client.connect(engines.urls, engines.attn_dp_sizes, engine)

    def __len__(self) -> int:
        return len(self.clients)

    def submit(self, by_engine: dict[int, dict[int, RolloutJob]]) -> None:
        jobs = {ticket: (engine, job) for engine, jobs in by_engine.items() for ticket, job in jobs.items()}
        for ticket, (engine, job) in sorted(jobs.items()):
            self._running[ticket] = self._runner.get_loop().create_task(
                self._sample(self.clients[engine], job)
            )

    def cancel(self, by_engine: dict[int, list[int]]) -> None:
        for tickets in by_engine.values():
            for ticket in tickets:
                self._running.pop(ticket).cancel()

    def collect(self, seconds: float) -> dict[int, Batch]:
        waiting = asyncio.wait(self._running.values(), timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        self._runner.run(waiting)
        finished = [ticket for ticket, task in self._running.items() if task.done()]
        return {ticket: self._running.pop(ticket).result() for ticket in finished}

    def report_loads(self) -> dict[int, LoadReport]:
        if not self._is_routed:
            return {}
        return {engine: self._runner.run(client.report_load()) for engine, client in enumerate(self.clients)}

    def move(self, by_engine: dict[int, list[Move]]) -> None:
        for engine, moves in by_engine.items():
            for move in moves:
                self._runner.run(self.clients[engine].move(move))

    def log_tail(self, engine: int) -> str:
        return ""

    def close(self) -> None:
        for client in self.clients:
            self._runner.run(client.close())

    async def _sample(self, client: EngineClient, job: RolloutJob) -> Batch:
        generate = client.for_group(GREEDY, job.samples)
        shared = random_tokens(PROMPT_TOKENS - 1)
        starts = [long_tail.starting_token(length) for length in lengths_of(job)]
        completions = await asyncio.gather(*(generate([*shared, start], CAP) for start in starts))
        for start, completion in zip(starts, completions, strict=True):
            assert completion.token_ids == list(range(start + 1, long_tail.VOCAB)), "a response has changed"
        return Batch(
            group=[job.group] * job.samples,
            prompt_ids=[[*shared, start] for start in starts],
            response_ids=[completion.token_ids for completion in completions],
            reward=[0.0] * job.samples,
        )


def jobs_of(batch: int) -> list[RolloutJob]:
    groups = range(batch * GROUPS, (batch + 1) * GROUPS)
    return [RolloutJob(group, Prompt([], ""), SAMPLES, GREEDY) for group in groups]


def generate_batch(dispatcher: Dispatcher, batch: int) -> None:
    for ticket in dispatcher.submit(jobs_of(batch)):
        while ticket.group is None:
            dispatcher.wait()


def fit_speed(engines: EngineGroup) -> EngineSpeed:
    """Runs each probe on both engines at once, since they compete for the memory's bandwidth."""

    async def time_probes() -> list[float]:
        clients = [EngineClient(url, engines.key) for url in engines.urls]
        seconds = []
        for responses, prompt, length in [PROBES[-1], *PROBES]:  # the first is a warm-up
            engines.post("flush_cache?timeout=30")
            start = time.perf_counter()
            await asyncio.gather(
                *(
                    client.generate(GREEDY, [*random_tokens(prompt - 1), 0], length)
                    for client in clients
                    for _ in range(responses)
                )
            )
            seconds.append(time.perf_counter() - start)
        await asyncio.gather(*(client.close() for client in clients))
        return seconds[1:]

    # The columns follow the first four fields of EngineSpeed.
    counts = [
        (length, responses * length, responses * length * (prompt + length / 2), responses * prompt)
        for responses, prompt, length in PROBES
    ]
    costs, _ = scipy.optimize.nnls(np.array(counts), np.array(asyncio.run(time_probes())))
    return EngineSpeed(*costs.tolist())


def simulated_seconds(hardware: Hardware, *, is_routed: bool) -> list[float]:
    engines = SimulatedEngines(
        hardware, Workload(PROMPT_TOKENS, CAP, lengths_of), spreads=is_routed, moves=is_routed
    )
    dispatcher = Dispatcher(engines, lambda: None, math.inf, clock=lambda: engines.now)
    seconds = []
    for batch in range(BATCHES):
        start = engines.now
        generate_batch(dispatcher, batch)
        seconds.append(max(response.end for response in engines.ended) - start)
    print(f"  simulated: {engines.retractions} retractions, {len(engines.moved)} moves")
    return seconds


def real_seconds(engines: EngineGroup) -> dict[bool, list[float]]:
    """The two routings take turns at each batch, so that a slow spell of the machine hits both."""
    seconds: dict[bool, list[float]] = {False: [], True: []}
    with asyncio.Runner() as runner:
        pools = {is_routed: RealEngines(engines, runner, is_routed=is_routed) for is_routed in seconds}
        for batch in range(BATCHES):
            for is_routed, pool in pools.items():
                engines.post("flush_cache?timeout=30")
                start = time.perf_counter()
                generate_batch(Dispatcher(pool, lambda: None, 600), batch)
                seconds[is_routed].append(time.perf_counter() - start)
        for is_routed, pool in pools.items():
            retractions = sum(client.retractions for client in pool.clients)
            moves = sum(client.moves for client in pool.clients)
            print(f"real, {_name(is_routed)}: {retractions} retractions, {moves} moves")
            pool.close()
    return seconds


def _name(is_routed: bool) -> str:
    return "spread and moved" if is_routed else "whole groups"


def two_engines(folder: Path) -> AbstractContextManager[EngineGroup]:
    long_tail.write_model(folder / "model")
    settings = [
        f"model={{path: {folder / 'model'}, dtype: float32}}",
        "cluster={gpus_per_node: 0, env: {OMP_NUM_THREADS: 1}}",
        f"rollout={{engines: 2, sglang: {{max_total_tokens: {CACHE_TOKENS}}}}}",
    ]
    return running_engines(load_config(None, settings), folder)


def main() -> None:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    with tempfile.TemporaryDirectory() as folder, ray_session(None), two_engines(Path(folder)) as engines:
        hardware = Hardware(engines=2, speed=fit_speed(engines), cache_tokens=CACHE_TOKENS)
        print(hardware.speed, flush=True)
        real = real_seconds(engines)
    bounds = [
        hardware.lower_bound(PROMPT_TOKENS, [lengths_of(job) for job in jobs_of(batch)])
        for batch in range(BATCHES)
    ]
    for is_routed, seconds in real.items():
        times_bound = sum(seconds) / sum(bounds)
        print(f"{_name(is_routed)}: {median_and_range(seconds)} s a batch, {times_bound:.2f}x the bound")
        errors = np.array(simulated_seconds(hardware, is_routed=is_routed)) / seconds - 1
        print(
            f"  its error: {median_and_range(errors, '+.0%')}, {statistics.mean(abs(errors)):.0%} on average"
        )
    gains = np.array(real[False]) / real[True]
    print(
        f"gain: {sum(real[False]) / sum(real[True]):.2f}x, by batch {median_and_range(gains)} (target 1.3x)"
    )


if __name__ == "__main__":
    main()
