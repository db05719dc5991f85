"""Measures the idle time of engines and trainer under each schedule: the real buffer on a virtual clock."""

import math
import random

from megarl.config import Config
from megarl.data import Position
from megarl.rollout.schedule.dispatcher import RolloutJob
from tools.benchmarks.virtual_engines import VirtualEngines, buffer_on

ENGINES = 64
GROUPS = 512
SAMPLES = 16
STEPS = 16
WARM_UP = 6  # steps that are not measured
# Response lengths are log-normal.
MEDIAN_TOKENS = 4096
SIGMA = 1.0
MAX_TOKENS = 32768
DECODE_SPEED = 40  # tokens a second, of one response
TRAIN_SPEED = 200_000  # tokens a second, of the whole trainer
SYNC_SECONDS = 10


def simulate(seed: int, *, streamed: bool = False, **rollout: object) -> tuple[float, float, float]:
    """Returns the seconds per step, and the idle fractions of an average engine and of the trainer."""
    tokens: dict[int, float] = {}

    def seconds(job: RolloutJob) -> list[float]:
        rng = random.Random(f"{seed} {job.group}")
        # Half of the variance lies between prompts, and half between the responses to one.
        typical = rng.gauss(math.log(MEDIAN_TOKENS), SIGMA / math.sqrt(2))
        lengths = [min(MAX_TOKENS, rng.lognormvariate(typical, SIGMA / math.sqrt(2))) for _ in range(SAMPLES)]
        tokens[job.group] = sum(lengths)
        return [length / DECODE_SPEED for length in lengths]

    sizes = {"prompts_per_step": GROUPS, "samples_per_prompt": SAMPLES}
    config = Config.model_validate({"run": {"steps": 1000}, "rollout": sizes | rollout})
    engines = VirtualEngines(ENGINES, seconds)
    buffer = buffer_on(engines, config, Position(), prompts=1, budget=4096)
    start = busy = training = 0.0
    for step in range(1, STEPS + 1):
        if step == WARM_UP + 1:
            start = engines.now
            busy = engines.busy_seconds()
            training = 0.0
        buffer.begin(step)
        is_last = False
        while not is_last:
            groups = buffer.take(whole=not streamed)
            is_last = buffer.is_complete
            work = sum(tokens[int(group.group[0])] for group in groups) / TRAIN_SPEED
            engines.now += work
            training += work
        engines.now += SYNC_SECONDS
        buffer.poll()
    elapsed = engines.now - start
    engines_idle = 1 - (engines.busy_seconds() - busy) / elapsed
    trainer_idle = 1 - training / elapsed
    return elapsed / (STEPS - WARM_UP), engines_idle, trainer_idle
