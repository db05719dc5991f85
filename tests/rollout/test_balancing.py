"""Moving responses between caches: the plan, and the real schedule on simulated engines."""

import random
from collections import Counter

import pytest

from megarl.config import Config
from megarl.data import Position
from megarl.engines.cache_load import CacheId, CacheLoad, LoadReport, Move
from megarl.rollout.schedule.balancing import plan_moves
from tools.simulation.engine_pool import Hardware, SimulatedEngines, Workload
from tools.simulation.recipes import buffer_on, log_normal_lengths
from tools.simulation.speed import EngineSpeed

A, B = CacheId(0), CacheId(1)
SPEED = EngineSpeed(per_step=0.02, per_response=2e-3, per_cached_token=5e-5, per_prefill_token=1e-3)


def moves_between(full, empty, movable=(100, 0), capacity=10**6):
    """Each load is (tokens, running, waiting). `movable` is what each worker has in the first cache."""
    loads = [CacheLoad(A, capacity, *full), CacheLoad(B, capacity, *empty)]
    return plan_moves({n: LoadReport([loads[n]], {A: movable[n]}) for n in range(2)})


def test_half_of_the_gap_moves_and_the_workers_that_own_the_responses_share_it():
    assert moves_between((800_000, 100, 0), (400_000, 50, 0)) == {0: [Move(A, B, 25)]}
    shared = moves_between((800_000, 100, 0), (400_000, 50, 0), movable=(10, 90))
    assert shared == {0: [Move(A, B, 10)], 1: [Move(A, B, 15)]}


@pytest.mark.parametrize(
    ("full", "empty"),
    [
        ((800_000, 100, 0), (620_000, 80, 0)),  # a small gap
        ((30_000, 1, 0), (0, 0, 0)),  # the last response is as fast where it is
        ((800_000, 100, 1), (0, 0, 0)),  # the abort might hit a retracted request
        ((999_000, 100, 0), (0, 0, 0)),  # or one that is about to be
        ((800_000, 100, 0), (400_000, 50, 1)),  # the target admits no more
        ((0, 0, 0), (0, 0, 0)),
    ],
)
def test_nothing_moves(full, empty):
    assert moves_between(full, empty) == {}


def test_a_smaller_cache_gets_only_what_fits():
    reports = {
        0: LoadReport([CacheLoad(A, 10**6, 800_000, 100, 0)], {A: 100}),
        1: LoadReport([CacheLoad(B, 20_000, 0, 0, 0)], {}),
    }
    assert plan_moves(reports) == {0: [Move(A, B, 2)]}


def group_ids(groups):
    return sorted(int(group.group[0]) for group in groups)


def run_with_kills(seed, *, is_routed):
    """Returns the groups of each step, and how many responses moved and were retracted."""
    rng = random.Random(seed)
    staleness, cap = rng.choice([0, 0, 1, 2]), 400
    config = Config(
        run={"steps": 4},
        rollout={"prompts_per_step": rng.randint(2, 6), "samples_per_prompt": 4, "max_staleness": staleness},
        algorithm={"dynamic_sampling": rng.random() < 0.4},
    )
    hardware = Hardware(rng.randint(2, 3), SPEED, rng.choice([450, 600, 9000]), dp_ranks=rng.randint(1, 2))

    def lengths(group):
        return log_normal_lengths(seed, group, 4, 150, cap)

    workload = Workload(
        rng.choice([4, 40]), cap, lambda job: lengths(job.group), lambda job: [0, 0, 0, job.group % 4 > 0]
    )
    saved, batches, counts = (0, Position()), [], Counter()
    while len(batches) < config.run.steps:  # each pass resumes from the last checkpoint
        engines = SimulatedEngines(hardware, workload, spreads=is_routed, moves=is_routed)
        buffer = buffer_on(engines, config, saved[1])
        del batches[saved[0] :]
        for step in range(saved[0] + 1, config.run.steps + 1):
            engines.resume(version=step - 1)
            buffer.begin(step)
            if rng.random() < 0.15:
                engines.now += 2
                buffer.poll()
                break
            batch = buffer.take(whole=True)
            assert all(0 <= step - 1 - group.weight_version[0] <= staleness for group in batch)
            for group in batch:
                assert group.response_ids.lengths.tolist() == lengths(int(group.group[0]))
            assert all(0 <= cache.used_tokens <= cache.capacity for cache in engines.caches.values())
            batches.append(group_ids(batch))
            engines.pause()
            if rng.random() < 0.5:
                saved = step, buffer.positions[""]
        assert len(set(engines.moved)) == len(engines.moved), "a response moved twice"
        counts.update(moves=len(engines.moved), retractions=engines.retractions)
    assert not any(cache.used_tokens or cache.waiting for cache in engines.caches.values())
    assert not any(report.movable for report in engines.report_loads().values())
    return batches, counts


def test_routing_changes_no_batch_and_no_response_despite_full_caches_syncs_and_kills():
    total = Counter()
    for seed in range(40):
        batches, counts = run_with_kills(seed, is_routed=True)
        assert batches == run_with_kills(seed, is_routed=False)[0], seed
        total += counts
    assert total["moves"] > 20
    assert total["retractions"] > 20


@pytest.mark.parametrize("seed", range(10))
def test_no_batch_beats_the_lower_bound(seed):
    rng = random.Random(seed)
    hardware = Hardware(rng.randint(1, 3), SPEED, rng.choice([450, 9000]), dp_ranks=rng.randint(1, 2))
    groups = [log_normal_lengths(seed, group, 4, 80, 400) for group in range(rng.randint(1, 12))]
    engines = SimulatedEngines(hardware, Workload(8, 400, lambda job: groups[job.group]))
    config = Config(rollout={"prompts_per_step": len(groups), "samples_per_prompt": 4})
    buffer = buffer_on(engines, config, Position())
    buffer.begin(1)
    buffer.take(whole=True)
    assert max(response.end for response in engines.ended) >= hardware.lower_bound(8, groups) - 1e-9


def test_a_simulated_engine_takes_the_time_of_a_loop_over_its_steps():
    lengths = [30, 7, 90]
    engines = SimulatedEngines(Hardware(1, SPEED, 9000), Workload(8, 400, lambda job: lengths))
    buffer = buffer_on(engines, Config(rollout={"prompts_per_step": 1, "samples_per_prompt": 3}), Position())
    buffer.begin(1)
    buffer.take(whole=True)
    seconds, expected = 8 * 1e-3, []
    for step in range(90):
        batch = sum(length > step for length in lengths)
        seconds += 0.02 + batch * (2e-3 + 5e-5 * (8 + step))
        if step + 1 in lengths:
            expected.append(seconds)
    assert [response.end for response in engines.ended] == pytest.approx(expected)
