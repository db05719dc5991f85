"""The pool of sandbox processes, with a small program that evaluates what it is sent."""

import asyncio
import sys

import pytest

from megarl.errors import InputError, RunError
from megarl.sandbox.pool import ProcessDied, ProcessPool

PROGRAM = """
import os, signal, time
from megarl.errors import InputError
from megarl.sandbox import wire

class Evaluator:
    def __init__(self, setup):
        exec(setup)

    def serve(self, channel):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        stream = channel.makefile("rb")
        while True:
            try:
                reply = eval(wire.read(stream))
            except KeyboardInterrupt:
                reply = "interrupted"
            channel.sendall(wire.encode(reply))
"""


@pytest.fixture
def with_pool(tmp_path, monkeypatch):
    (tmp_path / "evaluator.py").write_text(PROGRAM)
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])

    def run(body, setup="", limit=2, **options):
        async def main():
            pool = ProcessPool("some.key", "evaluator:Evaluator", (setup,), limit, **options)
            try:
                return await body(pool)
            finally:
                await pool.close()

        return asyncio.run(main())

    return run


async def evaluate(pool, expression="os.getpid()", reusable=True):
    async with pool.acquire() as process:
        process.send(expression)
        reply = await process.reply()
        process.reusable = reusable
        return reply


def test_a_process_is_prepared_once_and_reused_only_if_the_caller_allows_it(with_pool):
    prepared = []

    async def prepare(process):
        prepared.append(process)

    async def body(pool):
        return [await evaluate(pool, reusable=reusable) for reusable in (True, False, True)]

    first, second, third = with_pool(body, prepare=prepare)
    assert first == second != third and len(prepared) == 2


def test_no_more_processes_than_the_limit_are_lent_out(with_pool):
    pids = with_pool(lambda pool: asyncio.gather(*(evaluate(pool) for _ in range(12))), limit=3)
    assert len(set(pids)) == 3


@pytest.mark.parametrize(
    ("expression", "message"), [("os._exit(3)", "exit status 3"), ("os.kill(os.getpid(), 9)", "signal 9")]
)
def test_a_dead_process_reports_how_it_ended_and_is_replaced(with_pool, expression, message):
    async def body(pool):
        with pytest.raises(ProcessDied, match=message):
            await evaluate(pool, expression)
        return await evaluate(pool, "1 + 1")

    assert with_pool(body) == 2


def test_a_request_that_timed_out_can_be_interrupted(with_pool):
    async def body(pool):
        await evaluate(pool)  # so that the process has its signal handler
        async with pool.acquire() as process:
            process.send("time.sleep(999)")
            with pytest.raises(TimeoutError):
                await process.reply(0.1)
            assert process.busy and await process.interrupt(30)
            return await process.reply()

    assert with_pool(body) == "interrupted"


@pytest.mark.parametrize(
    ("setup", "error", "message"),
    [
        ("raise InputError('some.key: is wrong')", InputError, r"^some\.key: is wrong$"),
        ("os._exit(1)", RunError, r"^some\.key: its process died"),
    ],
)
def test_a_program_that_cannot_be_built_raises_in_the_caller(with_pool, setup, error, message):
    with pytest.raises(error, match=message):
        with_pool(evaluate, setup)


def test_closing_the_pool_prints_nothing(with_pool, capfd):
    with_pool(lambda pool: asyncio.gather(*(evaluate(pool) for _ in range(20))), limit=20)
    assert capfd.readouterr() == ("", "")
