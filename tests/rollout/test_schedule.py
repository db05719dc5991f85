"""The dispatcher and the buffer, on scripted engines and a virtual clock."""

import math
import random
from collections import Counter

import pytest

from megarl.config import Config
from megarl.data import Position, Prompt, PromptCursor
from megarl.errors import WorkerLost
from megarl.rollout.schedule.buffer import Buffer
from megarl.rollout.schedule.dispatcher import Dispatcher, RolloutJob
from tests.support.virtual_engines import VirtualEngines, buffer_on

PROMPTS = 7


def jobs(*samples):
    return [RolloutJob(group, Prompt([], ""), count, None) for group, count in enumerate(samples)]


def lasting(seconds):
    return lambda job: [seconds[job.group]] * job.samples


def dispatcher_on(engines, check_engines=None, timeout=100, **options):
    return Dispatcher(engines, check_engines, timeout, clock=lambda: engines.now, **options)


def configure(size, steps, staleness=0, order="prompt", refills=None, colocate=False):
    rollout = {"prompts_per_step": size, "samples_per_prompt": 2, "max_staleness": staleness, "order": order}
    algorithm = {} if refills is None else {"dynamic_sampling": True, "max_refills": refills}
    return Config(run={"steps": steps}, rollout=rollout, algorithm=algorithm, cluster={"colocate": colocate})


def group_ids(groups):
    return sorted(int(group.group[0]) for group in groups)


def step_of(buffer, step):
    buffer.begin(step)
    return group_ids(buffer.take(whole=True))


def test_a_group_goes_to_the_least_loaded_engine_once_it_fits():
    engines = VirtualEngines(2, lasting([9, 1, 2, 1, 1]))
    dispatcher = dispatcher_on(engines, max_in_flight=4)
    tickets = dispatcher.submit(jobs(4, 2, 2, 2, 8))
    assert [ticket.engine for ticket in tickets] == [0, 1, 1, None, None]
    dispatcher.wait()
    assert (engines.now, [ticket.engine for ticket in tickets]) == (1, [0, 1, 1, 1, None])
    dispatcher.wait()
    assert tickets[4].engine == 1  # larger than max_in_flight, it runs alone


def test_cancelled_work_makes_room_and_never_comes_back():
    engines = VirtualEngines(1, lasting([1, 1, 5]))
    dispatcher = dispatcher_on(engines, max_in_flight=2)
    running, queued, kept = dispatcher.submit(jobs(2, 2, 2))
    dispatcher.cancel([running, queued])
    dispatcher.wait()
    assert (engines.now, running.group, queued.group, len(kept.group)) == (5, None, None, 2)


def test_the_engines_are_checked_while_it_waits_and_a_silent_one_is_named():
    engines, checks = VirtualEngines(2, lasting([20, math.inf])), []
    dispatcher = dispatcher_on(engines, lambda: checks.append(engines.now), timeout=50)
    dispatcher.submit(jobs(1, 1))
    dispatcher.wait()
    with pytest.raises(WorkerLost, match=r"rollout rank 1 took over cluster\.timeout, 50 s"):
        dispatcher.wait()
    assert checks == [15, 30, 45, 60]


def test_groups_are_handed_over_as_they_finish():
    engines = VirtualEngines(1, lasting([8, 1, 1, 3]))
    buffer = buffer_on(engines, configure(4, 1), Position(), PROMPTS, 99)
    buffer.begin(1)
    parts = [(group_ids(buffer.take(whole=False)), engines.now, buffer.is_complete) for _ in range(3)]
    assert parts == [([1, 2], 1, False), ([3], 3, False), ([0], 8, True)]


def test_a_dropped_group_is_replaced_while_a_slow_one_still_runs():
    engines = VirtualEngines(1, lasting([10] + [1] * 9), lambda job: [0, job.group not in (1, 2)])
    buffer = buffer_on(engines, configure(2, 2, refills=3), Position(), PROMPTS, 99)
    assert (step_of(buffer, 1), engines.now) == ([0, 3], 10)
    assert (group_ids(buffer.used), buffer.positions[""]) == ([0, 1, 2, 3], Position(4))


def test_surplus_is_kept_where_staleness_allows():
    for staleness, version in ((0, 1), (1, 0)):
        engines = VirtualEngines(1, lasting([1] * 99), lambda job: [0, job.group >= 2])
        buffer = buffer_on(engines, configure(2, 2, staleness, refills=3), Position(), PROMPTS, 99)
        assert step_of(buffer, 1) == [2, 3]
        engines.version = 1
        assert step_of(buffer, 2) == [4, 5]
        assert {int(group.weight_version[0]) for group in buffer.used} == {version}


def test_a_slow_group_is_postponed_until_its_deadline_and_stays_pending():
    engines = VirtualEngines(1, lasting([1, 50] + [1] * 9))
    buffer = buffer_on(engines, configure(2, 4, staleness=1, order="ready"), Position(), PROMPTS, 99)
    assert (step_of(buffer, 1), engines.now, buffer.positions[""]) == ([0, 2], 1, Position(3, (1,)))
    assert (step_of(buffer, 2), engines.now, buffer.positions[""]) == ([1, 3], 50, Position(4))


def test_the_examples_in_the_buffers_docstring():
    engines = VirtualEngines(1, lasting([1] * 99))
    buffer = buffer_on(engines, configure(4, 9, staleness=1), Position(), PROMPTS, 99)
    for step, trained in ((1, [0, 1, 2, 3]), (2, [4, 5, 6, 7])):
        engines.version = step - 1
        assert step_of(buffer, step) == trained
        assert {int(group.weight_version[0]) for group in buffer.used} == {0}
        assert group_ids(group for _, _, group in engines.running.values()) == [id + 4 for id in trained]

    engines = VirtualEngines(1, lasting([2, 2, 50, 50] + [1] * 99))
    buffer = buffer_on(engines, configure(4, 9, staleness=1, order="ready"), Position(), PROMPTS, 99)
    buffer.begin(1)
    assert len(engines.running) == 6
    assert group_ids(buffer.take(whole=True)) == [0, 1, 4, 5]
    assert step_of(buffer, 2)[:2] == [2, 3]


@pytest.mark.parametrize("seed", range(150))
def test_each_prompt_is_used_once_within_max_staleness_despite_random_timing_and_restarts(seed):
    rng = random.Random(seed)
    size, steps, staleness = rng.randint(1, 5), rng.randint(1, 9), rng.randint(0, 3)
    order, refills = rng.choice(["prompt", "ready"]), rng.choice([None, None, 0, 1, 4])
    config = configure(size, steps, staleness, order, refills, colocate=rng.random() < 0.3)
    informative = [refills is None or rng.random() < 0.5 for _ in range(2000)]
    limit = size * (1 + (refills or 0))
    saved, history = (0, Position()), []

    while len(history) < steps:  # each pass restarts from the last checkpoint
        engines = VirtualEngines(
            rng.randint(1, 3),
            lambda job: [rng.lognormvariate(0, 1.5) for _ in range(job.samples)],
            lambda job: [0, informative[job.group]],
        )
        buffer = buffer_on(engines, config, saved[1], PROMPTS, budget=rng.choice([2, 6, 99]))
        for step in range(saved[0] + 1, steps + 1):
            engines.version = step - 1
            buffer.begin(step)
            batch = buffer.take(whole=rng.random() < 0.5)
            if rng.random() < 0.1:
                del history[saved[0] :]
                break
            while not buffer.is_complete:
                engines.now += rng.random()
                batch += buffer.take(whole=False)
            assert all(0 <= engines.version - group.weight_version[0] <= staleness for group in batch)
            assert group_ids(batch) == [place for place in group_ids(buffer.used) if informative[place]]
            assert len(buffer.used) <= limit and len(batch) <= size
            assert len(batch) == size or len(buffer.used) == limit
            history.append(list(buffer.used))
            engines.now += rng.expovariate(1)
            buffer.poll()
            if rng.random() < 0.4:
                saved = step, buffer.positions[""]

    used, end = [place for groups in history for place in group_ids(groups)], buffer.positions[""]
    assert sorted([*used, *end.pending]) == list(range(end.prompts))
    assert not engines.running
    if refills is None:
        assert end == Position(size * steps)
    if order == "prompt":
        assert used == sorted(used)
    stream = PromptCursor(range(PROMPTS), config.run.seed, shuffle=True).take(end.prompts)
    assert all(g.prompt_index[0] == stream[g.group[0]] for groups in history for g in groups)


def mixed_buffer(engines, config, start, budget=99):
    data = {
        task: [Prompt([], "", index=index, task=task) for index in range(PROMPTS)] for task in config.tasks
    }
    cursors = {task: PromptCursor(prompts, config.run.seed, shuffle=True) for task, prompts in data.items()}
    return Buffer(
        config, cursors, dispatcher_on(engines, lambda: None, timeout=1e9, max_in_flight=budget), start
    )


def with_tasks(config, tasks):
    return Config(**config.model_dump(exclude={"tasks"}), tasks=tasks)


def test_each_task_is_sampled_with_its_own_stop_strings_and_one_without_weight_never():
    tasks = {"a": {"rollout": {"stop": "A"}}, "b": {"weight": 2}, "c": {"weight": 0}}
    sent = []
    engines = VirtualEngines(1, lambda job: sent.append((job.prompt.task, job.sampling.stop)) or [1, 1])
    step_of(mixed_buffer(engines, with_tasks(configure(3, 1), tasks), {}), 1)
    assert sorted(sent) == [("a", ["A"]), ("b", []), ("b", [])]


def test_surplus_is_cancelled_only_when_no_task_waits_for_a_group():
    """Without staleness, cancelling aborts every request that an engine has."""
    seconds = {0: 1, 2: 1, 4: 1, 1: 1, 3: 30, 6: 1, 8: 99, 5: 50}  # the task a has the even groups
    engines = VirtualEngines(1, lambda job: [seconds.get(job.group, 99)] * 2, lambda job: [0, job.group > 2])
    cancelled_at, cancel = [], engines.cancel
    engines.cancel = lambda tickets: (cancelled_at.append(engines.now), cancel(tickets))
    buffer = mixed_buffer(engines, with_tasks(configure(2, 9, refills=9), {"a": {}, "b": {}}), {})
    assert step_of(buffer, 1) == [3, 4]
    assert cancelled_at == [31] and not engines.running


@pytest.mark.parametrize("seed", range(80))
def test_each_batch_follows_the_task_weights_despite_slow_tasks_dropped_groups_and_resumes(seed):
    rng = random.Random(seed)
    size, steps, staleness = rng.randint(1, 7), rng.randint(1, 12), rng.randint(0, 3)
    order, refills = rng.choice(["prompt", "ready"]), rng.choice([None, None, 30])
    weights = {task: rng.choice([0.2, 1, 1, 3]) for task in "abc"[: rng.randint(2, 3)]}
    tasks = {task: {"weight": weight} for task, weight in weights.items()}
    config = with_tasks(configure(size, steps, staleness, order, refills, rng.random() < 0.3), tasks)
    shares = {task: size * weight / sum(weights.values()) for task, weight in weights.items()}
    sent, positions, trained, used = [], {}, Counter(), {task: [] for task in weights}

    def seconds(job):
        sent.append(job)
        return [rng.lognormvariate(3 * (job.prompt.task == "a"), 1) for _ in range(job.samples)]

    for step in range(1, steps + 1):
        if step == 1 or rng.random() < 0.2:
            engines = VirtualEngines(2, seconds, lambda job: [0, job.prompt.task != "b" or job.group % 5 < 2])
            buffer, sent[:] = mixed_buffer(engines, config, positions, rng.choice([2, 99])), []
        engines.version = step - 1
        buffer.begin(step)
        batch = buffer.take(whole=True)
        task_of = {job.group: job.prompt.task for job in sent}
        counts = Counter(task_of[group] for group in group_ids(batch))
        trained += counts
        assert len(batch) == size
        assert all(abs(counts[task] - share) < 1 for task, share in shares.items())
        assert all(abs(trained[task] - share * step) < 1 for task, share in shares.items())
        assert all(0 <= engines.version - group.weight_version[0] <= staleness for group in batch)
        for group in buffer.used:
            used[task_of[int(group.group[0])]].append((int(group.group[0]), int(group.prompt_index[0])))
        if refills is None:
            assert len(sent) == len(task_of), "a group was sampled twice"
        positions = buffer.positions

    for task, end in positions.items():
        stream = PromptCursor(range(PROMPTS), config.run.seed, shuffle=True).take(end.prompts)
        expected = [index for place, index in enumerate(stream) if place not in end.pending]
        assert [index for _, index in sorted(used[task])] == expected
