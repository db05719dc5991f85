"""Trains several runs of a sweep at the same time, each with its controller in a separate process."""

import os
import pickle
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal

from megarl.cluster.nodes import count_gpus_per_node, gpu_counts
from megarl.cluster.placement import place
from megarl.cluster.runtime import ray_session
from megarl.cluster.worker_group import log_tail
from megarl.config import Config
from megarl.controller.signals import on_sigterm
from megarl.errors import InputError, RunError

# A run reached its last step, was stopped by SIGTERM before that, or failed.
type RunOutcome = Literal["finished", "stopped"] | RunError

_SIGTERM_STATUS = 128 + signal.SIGTERM
_POLL_SECONDS = 0.2


def max_parallel_runs(configs: Sequence[Config], requested: int | None) -> int:
    """Returns how many of these runs may train at the same time. `requested` is `sweep.parallel`."""
    if requested == 1 or len(configs) < 2:
        return 1
    obstacle = _why_not_parallel(configs)
    if requested and obstacle:
        raise InputError(f"sweep.parallel: {obstacle}")
    if requested:
        return requested
    addresses = {config.cluster.address for config in configs}
    if obstacle or None in addresses or len(addresses) > 1:
        return 1
    with ray_session(addresses.pop()):
        import ray

        placements = [place(config, count_gpus_per_node(config)) for config in configs]
        needs = [[placement.gpus_on(node) for node in range(placement.nodes)] for placement in placements]
        return runs_that_fit(needs, gpu_counts(), int(ray.available_resources().get("GPU", 0)))


def runs_that_fit(needs: list[list[int]], node_gpus: list[int], free_gpus: int) -> int:
    """`needs` lists, for each run, the GPUs that it takes on each of its nodes.

    Any of the runs may come to train together, so each is counted as if it were the largest.
    """
    gpus_per_node = max(map(max, needs))
    nodes_per_run = max(map(len, needs))
    if not gpus_per_node:
        return 1
    # A slot is the room for one run on one node.
    slots = [gpus // gpus_per_node for gpus in node_gpus]
    upper_bound = min(sum(slots), free_gpus // gpus_per_node) // nodes_per_run
    for runs in range(upper_bound, 1, -1):
        # A run's slots must be on different nodes, so no node can give more than one slot to each run.
        if sum(min(node_slots, runs) for node_slots in slots) >= runs * nodes_per_run:
            return runs
    return 1


def _why_not_parallel(configs: Sequence[Config]) -> str | None:
    if any(config.rollout.urls for config in configs):
        return "the runs would overwrite each other's weights in the engines of rollout.urls; set it to 1"
    if any(config.cluster.address is None and count_gpus_per_node(config) for config in configs):
        return "the runs would take the same GPUs; start a Ray cluster and set cluster.address"
    return None


def train_in_parallel(
    configs: Sequence[Config], max_running: int, announce: Callable[[int, Path], None]
) -> Generator[tuple[int, RunOutcome]]:
    """Yields each run's index and outcome as it ends. `announce` gets its index and log file as it starts.

    SIGTERM is passed on to the runs that are training, and no more are started.
    """
    waiting = list(range(len(configs)))
    running: dict[int, subprocess.Popen[bytes]] = {}
    stopping = False

    def stop() -> None:
        nonlocal stopping
        stopping = True
        for process in running.values():
            process.terminate()

    with on_sigterm(stop):
        try:
            while running or (waiting and not stopping):
                while waiting and len(running) < max_running and not stopping:
                    index = waiting.pop(0)
                    announce(index, _controller_log(configs[index]))
                    running[index] = _start_controller(configs[index])
                time.sleep(_POLL_SECONDS)
                ended = [index for index, process in running.items() if process.poll() is not None]
                for index in ended:
                    yield index, _outcome(running.pop(index).returncode, configs[index])
            for index in waiting:
                yield index, "stopped"
        finally:
            for process in running.values():
                process.send_signal(signal.SIGINT)
            for process in running.values():
                process.wait()


def _controller_log(config: Config) -> Path:
    return Path(str(config.run.dir), "logs", "controller.log")


def _start_controller(config: Config) -> subprocess.Popen[bytes]:
    """Starts a process that runs `_main`, below."""
    log_file = _controller_log(config)
    log_file.parent.mkdir(parents=True, exist_ok=True)
    command = [sys.executable, "-m", "megarl.cluster.die_with_parent", str(os.getpid()), __name__]
    with log_file.open("ab") as output:
        # A new session keeps the terminal's Ctrl-C from it, so that it gets that only once, from here.
        process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=output, stderr=output, start_new_session=True
        )
    assert process.stdin
    # The config may hold secrets, so it goes through a pipe and not a file.
    with suppress(BrokenPipeError), process.stdin:
        pickle.dump(config, process.stdin)
    return process


def _outcome(status: int, config: Config) -> RunOutcome:
    if status == 0:
        return "finished"
    if status in (_SIGTERM_STATUS, -signal.SIGTERM):
        return "stopped"
    return RunError(f"its controller exited with status {status}. {log_tail(_controller_log(config))}")


def _main() -> None:
    from megarl.controller import runs

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job would ignore it
    config = pickle.load(sys.stdin.buffer)
    try:
        last_step = runs.train(config)
    except (InputError, RunError, OSError) as error:
        sys.exit(f"error: {error}")
    sys.exit(_SIGTERM_STATUS if last_step < config.run.steps else 0)


if __name__ == "__main__":
    _main()
