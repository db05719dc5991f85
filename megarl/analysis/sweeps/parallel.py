"""Trains several runs at once, each under a controller in a process of its own."""

import os
import pickle
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from pathlib import Path

from megarl.cluster.nodes import count_gpus_per_node, gpu_counts
from megarl.cluster.placement import place
from megarl.cluster.runtime import ray_session
from megarl.cluster.worker_group import log_tail
from megarl.config import Config
from megarl.controller.signals import on_sigterm
from megarl.errors import InputError, RunError

_STOPPED = 128 + signal.SIGTERM
_POLL_SECONDS = 0.2


def count_room(configs: Sequence[Config], asked: int | None) -> int:
    """How many of these runs may go at once."""
    if asked == 1 or len(configs) < 2:
        return 1
    obstacle = _why_in_turn(configs)
    if asked and obstacle:
        raise InputError(f"sweep.parallel: {obstacle}")
    if asked:
        return asked
    addresses = {config.cluster.address for config in configs}
    if obstacle or None in addresses or len(addresses) > 1:
        return 1
    with ray_session(addresses.pop()):
        import ray

        placements = [place(config, count_gpus_per_node(config)) for config in configs]
        needs = [[own.gpus_on(node) for node in range(own.nodes)] for own in placements]
        return runs_that_fit(needs, gpu_counts(), int(ray.available_resources().get("GPU", 0)))


def runs_that_fit(needs: list[list[int]], nodes: list[int], free_gpus: int) -> int:
    """Each run needs so many GPUs on each of its nodes. Any mix must fit, so all count as the largest."""
    gpus, spread = max(map(max, needs)), max(map(len, needs))
    if not gpus:
        return 1
    shares = [count // gpus for count in nodes]
    # A run takes each of its shares from another node.
    counts = range(1, min(sum(shares), free_gpus // gpus) // spread + 1)
    return max((n for n in counts if sum(min(share, n) for share in shares) >= n * spread), default=1)


def _why_in_turn(configs: Sequence[Config]) -> str | None:
    if any(config.rollout.urls for config in configs):
        return "the runs would replace each other's weights in the engines of rollout.urls"
    if any(config.cluster.address is None and count_gpus_per_node(config) for config in configs):
        return "the runs would take the same GPUs; start Ray, and set cluster.address"
    return None


def train_side_by_side(
    configs: Sequence[Config], room: int, announce: Callable[[int, Path], None]
) -> Generator[tuple[int, bool | RunError]]:
    """Each run's place as it ends, with whether it reached its last step, or how it failed.

    SIGTERM is passed on, and no more runs start.
    """
    waiting, running = list(range(len(configs))), dict[int, subprocess.Popen[bytes]]()
    stopping = False

    def stop() -> None:
        nonlocal stopping
        stopping = True
        for process in running.values():
            process.terminate()

    with on_sigterm(stop):
        try:
            while running or (waiting and not stopping):
                while waiting and len(running) < room and not stopping:
                    number = waiting.pop(0)
                    announce(number, _console(configs[number]))
                    running[number] = _start(configs[number])
                time.sleep(_POLL_SECONDS)
                for number in [number for number, process in running.items() if process.poll() is not None]:
                    yield number, _outcome(running.pop(number).returncode, configs[number])
            yield from ((number, False) for number in waiting)
        finally:
            for process in running.values():
                process.send_signal(signal.SIGINT)
            for process in running.values():
                process.wait()


def _console(config: Config) -> Path:
    return Path(str(config.run.dir), "logs", "controller.log")


def _start(config: Config) -> subprocess.Popen[bytes]:
    _console(config).parent.mkdir(parents=True, exist_ok=True)
    command = [sys.executable, "-m", "megarl.cluster.die_with_parent", str(os.getpid()), __name__]
    with _console(config).open("ab") as console:
        # In a session of its own, it gets each Ctrl-C once: from here.
        process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=console, stderr=console, start_new_session=True
        )
    assert process.stdin
    with suppress(BrokenPipeError), process.stdin:  # not by a file, since it may hold secrets
        pickle.dump(config, process.stdin)
    return process


def _outcome(status: int, config: Config) -> bool | RunError:
    if status in (0, _STOPPED, -signal.SIGTERM):
        return status == 0
    return RunError(f"its controller ended with the status {status}. {log_tail(_console(config))}")


def _main() -> None:
    from megarl.controller import runs

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job would ignore it
    config = pickle.load(sys.stdin.buffer)
    try:
        sys.exit(_STOPPED if runs.train(config) < config.run.steps else 0)
    except (InputError, RunError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    _main()
