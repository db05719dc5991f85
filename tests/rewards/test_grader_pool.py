"""Reward functions in real grader processes."""

import asyncio
import math
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from megarl.errors import RunError
from megarl.rewards import RewardRequest
from megarl.rewards.grader_pool import GraderPool

# The response is a statement to run, and the ground truth is the reward.
SOURCE = """
import asyncio, os, sys, time

def plain(solution_str, ground_truth):
    exec(solution_str)
    return {"score": ground_truth, "pid": os.getpid()}

arrived = []

async def judge(solution_str, ground_truth):
    if solution_str == "meet":
        arrived.append(1)
        while len(arrived) < 8:
            await asyncio.sleep(0.01)
    elif solution_str == "wait":
        await asyncio.Event().wait()
    else:
        await asyncio.sleep(0.05)
        exec(solution_str)
        await asyncio.sleep(0.05)
    return ground_truth
"""


@pytest.fixture
def file(tmp_path):
    (tmp_path / "reward.py").write_text(SOURCE)
    return tmp_path / "reward.py"


def grade(spec, texts, workers=1, timeout=30.0, answers=None):
    async def main():
        graders = GraderPool(spec, workers, timeout)
        jobs = zip(texts, answers or range(len(texts)), strict=True)
        try:
            return await asyncio.gather(
                *(graders.grade(RewardRequest("", text, answer, {})) for text, answer in jobs)
            )
        finally:
            await graders.close()

    return asyncio.run(main())


def rewards(scores):
    return [None if math.isnan(score.reward) else score.reward for score in scores]


def wait_until(condition):
    for _ in range(3000):
        if condition():
            return
        time.sleep(0.01)
    pytest.fail("it never happened")


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_math_verify_works_from_a_loop_off_the_main_thread():
    with ThreadPoolExecutor(1) as thread:
        assert rewards(thread.submit(grade, "math", ["1/2"], answers=["0.5"]).result()) == [1]


def test_the_job_after_three_that_hang_is_scored(file):
    before = set(psutil.Process().children(recursive=True))
    scores = grade(f"{file}:plain", ["time.sleep(999)"] * 3 + [""], workers=2, timeout=0.5)
    assert rewards(scores) == [None, None, None, 3]
    assert "reward.timeout (0.5 s)" in scores[0].error
    assert set(psutil.Process().children(recursive=True)) <= before


def test_an_exception_or_crash_fails_only_its_own_sample(file):
    scores = grade(f"{file}:plain", ["", "1 / 0", "sys.exit(4)", "", "os._exit(3)", ""])
    assert rewards(scores) == [0, None, None, 3, None, 5]
    assert "ZeroDivisionError" in scores[1].error and "reward.py" in scores[1].error
    assert "exit status 3" in scores[4].error
    assert scores[0].components["pid"] == scores[3].components["pid"] != scores[5].components["pid"]


def test_printing_is_harmless_and_stays_off_standard_output(file, capfd):
    scores = grade(f"{file}:plain", ["print('hello'); os.write(1, b'raw')", "sys.stdin.read()"])
    assert rewards(scores) == [0, 1]
    assert capfd.readouterr() == ("", "hello\nraw")


def test_starting_and_queueing_are_not_timed(file):
    file.write_text(SOURCE + "time.sleep(0.7)")
    assert rewards(grade(f"{file}:plain", ["time.sleep(0.1)"] * 7, timeout=0.6)) == list(range(7))


def test_a_plain_function_may_run_a_loop_and_get_a_large_job(file):
    assert rewards(grade(f"{file}:plain", ["asyncio.run(asyncio.sleep(0))", "#" * 2**22])) == [0, 1]


def test_threads_that_a_reward_file_starts_on_import_keep_running(file):
    file.write_text(
        SOURCE + "import concurrent.futures as f; pool = f.ThreadPoolExecutor(1); pool.submit(int)"
    )
    assert rewards(grade(f"{file}:plain", ["pool.submit(int).result()"] * 3, workers=2)) == [0, 1, 2]


def test_as_many_processes_grade_as_there_are_workers_and_none_outlives_the_pool(file):
    pids = {int(score.components["pid"]) for score in grade(f"{file}:plain", [""] * 20, workers=3)}
    assert len(pids) == 3
    wait_until(lambda: all(map(gone, pids)))


def test_async_jobs_overlap_and_time_out_one_by_one(file):
    scores = grade(f"{file}:judge", ["wait"] + ["meet"] * 8, timeout=0.5)
    assert rewards(scores) == [None, *range(1, 9)]
    assert "reward.timeout" in scores[0].error


@pytest.mark.parametrize("fault", ["os._exit(1)", pytest.param("time.sleep(999)", marks=pytest.mark.slow)])
def test_an_async_job_that_stops_its_process_spares_the_others(file, fault):
    assert rewards(grade(f"{file}:judge", ["", "", fault], timeout=0.5)) == [0, 1, None]


@pytest.mark.parametrize(("source", "message"), [("import nothing", "nothing"), ("os._exit(7)", "status 7")])
def test_a_function_that_does_not_load_is_fatal(file, source, message):
    file.write_text(SOURCE + source)
    with pytest.raises(RunError, match=f"reward.function: .*{message}"):
        grade(f"{file}:plain", [""])


def test_a_hung_grader_dies_with_its_killed_parent(file, tmp_path):
    note = tmp_path / "pid"
    # The power holds the GIL, so no thread of the grader could notice anything.
    job = f"open({str(note)!r}, 'w').write(str(os.getpid())); n = 10; n ** n ** n"
    code = (
        "import asyncio\n"
        "from megarl.rewards import RewardRequest\n"
        "from megarl.rewards.grader_pool import GraderPool\n"
        "async def main():\n"
        f"    await GraderPool('{file}:plain', 1, 999).grade(RewardRequest('', {job!r}, 0, {{}}))\n"
        "asyncio.run(main())"
    )
    with subprocess.Popen([sys.executable, "-c", code]) as parent:
        try:
            wait_until(lambda: note.exists() and note.read_text())
        finally:
            parent.kill()
    pid = int(note.read_text())
    try:
        wait_until(lambda: gone(pid))
    finally:
        if not gone(pid):
            psutil.Process(pid).kill()
