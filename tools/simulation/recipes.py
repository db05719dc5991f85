"""Simulates the steps of a cluster recipe on H100s.

Response lengths are log-normal with a sigma of 1, around a median of an eighth of the cap, which cuts 2% of
them. Half of the variance lies between prompts, and half between the responses to one.
"""

import math
import random
from dataclasses import dataclass, replace

from megarl.algorithms.streaming import why_not_streamed
from megarl.batch import Batch
from megarl.config import Config
from megarl.data import Position, Prompt, PromptCursor
from megarl.engines.sharding import Sharding
from megarl.engines.speculation import speculation_options
from megarl.metrics.engine_metrics import tail_fraction
from megarl.planning.planner import Planner, configured_architecture
from megarl.rollout.schedule.buffer import Buffer
from megarl.rollout.schedule.dispatcher import Dispatcher, RolloutJob
from tools.simulation.engine_pool import Hardware, SimulatedEngines, Workload
from tools.simulation.speed import PEAK_FLOPS, h100_speed, speculation_of

PROMPT_TOKENS = 256
MEDIAN_SHARE = 1 / 8
# Assumptions that no GPU has confirmed.
ACCEPTANCE = 0.7  # of a drafted token, under `rollout.speculation`
_DENSE_MFU = 0.35
_EXPERT_MFU = 0.2
_SYNC_SECONDS = 10
_COLOCATED_SYNC_SECONDS = 30  # with freeing and restoring both sides' memory
_KEPT_SHARE = 0.75  # of the groups, under dynamic sampling


def log_normal_lengths(seed: int, group: int, samples: int, median: float, cap: int) -> list[int]:
    rng = random.Random(f"{seed} {group}")
    sigma = math.sqrt(0.5)
    typical = rng.gauss(math.log(median), sigma)
    return [min(cap, math.ceil(rng.lognormvariate(typical, sigma))) for _ in range(samples)]


def buffer_on(engines: SimulatedEngines, config: Config, start: Position) -> Buffer:
    dispatcher = Dispatcher(engines, lambda: None, timeout=math.inf, clock=lambda: engines.now)
    cursor = PromptCursor([Prompt([], "")], config.run.seed, shuffle=False)
    return Buffer(config, {"": cursor}, dispatcher, {"": start})


@dataclass(frozen=True)
class Generation:
    seconds: float
    lower_bound: float
    tail_fraction: float
    retractions: int
    moves: int


@dataclass(frozen=True)
class Step:
    seconds: float
    engines_idle: float  # the share of the time in which an average engine computed nothing
    trainer_idle: float


class RecipeSimulation:
    def __init__(
        self, config: Config, seed: int, median_share: float = MEDIAN_SHARE, acceptance: float = ACCEPTANCE
    ) -> None:
        self._config = config
        self._seed = seed
        self._median = median_share * config.rollout.max_new_tokens
        self._model = configured_architecture(config.model)
        planner = Planner(self._model, config.cluster.gpus_per_node or 0, config.cluster.gpu_memory_gb)
        plan = planner.plan(config)
        without_draft = planner.plan(config.updated({"rollout.speculation": "none"})).engine
        if not (plan.placement and plan.engine and without_draft):
            raise ValueError(f"the recipe has no engines on GPUs: {plan.problems}")
        self.problems = plan.problems
        self._trainer_gpus = {role: len(slots) for role, slots in plan.placement.trainers.items()}
        dp_ranks = Sharding.of(config).attn_dp
        speed = h100_speed(config, self._model, without_draft)
        running = speculation_options(config).get("max_running_requests", Hardware.max_running * dp_ranks)
        self._hardware = Hardware(
            engines=len(plan.placement.engines),
            speed=replace(speed, speculation=speculation_of(config, self._model, acceptance)),
            cache_tokens=plan.engine.kv_tokens // dp_ranks,
            dp_ranks=dp_ranks,
            max_running=min(plan.engine.state_samples or running, running) // dp_ranks,
        )
        cap = config.rollout.max_new_tokens
        self._workload = Workload(PROMPT_TOKENS, cap, lambda job: self._lengths(job.group), self._rewards)

    def generation(self, *, spreads: bool, moves: bool) -> Generation:
        """Generates the second batch of a run, when the routers know how long a typical response is."""
        engines = SimulatedEngines(self._hardware, self._workload, spreads=spreads, moves=moves)
        buffer = buffer_on(engines, self._config, Position())
        buffer.begin(1)
        buffer.take(whole=True)
        engines.pause()
        engines.resume(version=1)
        start = engines.now
        retractions = engines.retractions
        engines.ended.clear()
        engines.moved.clear()

        buffer.begin(2)
        groups = [self._lengths(int(group.group[0])) for group in buffer.take(whole=True)]
        return Generation(
            seconds=engines.now - start,
            lower_bound=self._hardware.lower_bound(PROMPT_TOKENS, groups),
            tail_fraction=tail_fraction([response.end - start for response in engines.ended]),
            retractions=engines.retractions - retractions,
            moves=len(engines.moved),
        )

    def mean_step(self, warm_up: int, steps: int) -> Step:
        engines = SimulatedEngines(self._hardware, self._workload)
        buffer = buffer_on(engines, self._config, Position())
        for step in range(1, warm_up + 1):
            self._run_step(step, engines, buffer)
        start = engines.now
        busy_before = engines.busy_seconds
        training = sum(self._run_step(warm_up + 1 + step, engines, buffer) for step in range(steps))
        elapsed = engines.now - start
        return Step(
            elapsed / steps, 1 - (engines.busy_seconds - busy_before) / elapsed, 1 - training / elapsed
        )

    def _run_step(self, step: int, engines: SimulatedEngines, buffer: Buffer) -> float:
        """Returns the seconds of training."""
        colocate = self._config.cluster.colocate
        whole = why_not_streamed(self._config) is not None
        training = 0.0
        buffer.begin(step)
        is_last = False
        while not is_last:
            seconds = self._training_seconds(buffer.take(whole=whole))
            is_last = buffer.is_complete
            if colocate:
                engines.pause()
            end = engines.now + seconds
            while engines.now < end:  # the controller looks after the rollouts while it waits
                engines.now = min(end, engines.now + 1)
                buffer.poll()
            training += seconds
        engines.pause()
        engines.now += _COLOCATED_SYNC_SECONDS if colocate else _SYNC_SECONDS
        engines.resume(version=step)
        return training

    def _training_seconds(self, groups: list[Batch]) -> float:
        """Every response trains, and a group's prompt is computed once."""
        model = self._model
        products = 0
        for group in groups:
            lengths = self._lengths(int(group.group[0]))
            products += (PROMPT_TOKENS + sum(lengths)) * (model.products + model.vocab * model.hidden)
            products += sum(model.mixing_products(length, PROMPT_TOKENS + length) for length in lengths)
        forward_seconds = 2 * products / (PEAK_FLOPS * (_EXPERT_MFU if model.experts else _DENSE_MFU))
        seconds = 0.0
        for role, gpus in self._trainer_gpus.items():
            trainer = self._config.trainer(role)
            # The backward pass costs two forward ones. Values and old log-probs may take another.
            passes = (2 if role == "actor" and self._config.actor.lora_rank else 3) * trainer.epochs
            passes += role == "critic" or trainer.minibatches > 1
            seconds += passes * forward_seconds / gpus
        return seconds

    def _lengths(self, group: int) -> list[int]:
        rollout = self._config.rollout
        return log_normal_lengths(
            self._seed, group, rollout.samples_per_prompt, self._median, rollout.max_new_tokens
        )

    def _rewards(self, job: RolloutJob) -> list[float]:
        is_kept = random.Random(f"{self._seed} {job.group} reward").random() < _KEPT_SHARE
        return [float(is_kept and sample == 0) for sample in range(job.samples)]
