"""How long engines and trainer stand idle under each schedule: the real buffer on a virtual clock."""

import math
import random

from megarl.config import Config
from megarl.data import Position
from megarl.rollout.schedule.dispatcher import RolloutJob
from tools.benchmarks.virtual_engines import VirtualEngines, buffer_on

ENGINES, GROUPS, SAMPLES, STEPS, WARM_UP = 64, 512, 16, 16, 6
MEDIAN, SIGMA, CAP = 4096, 1.0, 32768  # of a response's tokens
DECODED, TRAINED = 40, 200_000  # tokens a second: of one response, and of the whole trainer
SYNC_SECONDS = 10


def simulate(seed: int, *, streamed: bool = False, **rollout: object) -> tuple[float, float, float]:
    """Seconds a step, and the shares of them in which an engine and the trainer have nothing to do."""
    tokens: dict[int, float] = {}

    def seconds(job: RolloutJob) -> list[float]:
        chance = random.Random(f"{seed} {job.group}")
        # Half of the variance lies between prompts, and half between the responses to one.
        typical = chance.gauss(math.log(MEDIAN), SIGMA / math.sqrt(2))
        lengths = [min(CAP, chance.lognormvariate(typical, SIGMA / math.sqrt(2))) for _ in range(SAMPLES)]
        tokens[job.group] = sum(lengths)
        return [length / DECODED for length in lengths]

    sizes = {"prompts_per_step": GROUPS, "samples_per_prompt": SAMPLES}
    config = Config.model_validate({"run": {"steps": 1000}, "rollout": sizes | rollout})
    engines = VirtualEngines(ENGINES, seconds)
    buffer = buffer_on(engines, config, Position(), prompts=1, budget=4096)
    start = busy = training = 0.0
    for step in range(1, STEPS + 1):
        if step == WARM_UP + 1:
            start, busy, training = engines.now, engines.busy_seconds(), 0.0
        buffer.begin(step)
        is_last = False
        while not is_last:
            groups = buffer.take(whole=not streamed)
            is_last = buffer.is_complete
            work = sum(tokens[int(group.group[0])] for group in groups) / TRAINED
            engines.now += work
            training += work
        engines.now += SYNC_SECONDS
        buffer.poll()
    elapsed = engines.now - start
    return elapsed / (STEPS - WARM_UP), 1 - (engines.busy_seconds() - busy) / elapsed, 1 - training / elapsed
