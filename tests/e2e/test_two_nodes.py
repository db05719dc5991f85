"""Two Ray nodes, in network namespaces with no route out, started by the script that the containers use."""

import os
import secrets
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.support.command import survivors
from tests.support.workers import ROOT, read_metrics

pytestmark = [
    pytest.mark.workers,
    pytest.mark.slow,
    pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("ip"), reason="needs root and iproute2"),
]
ADDRESSES = ["10.77.0.1", "10.77.0.2"]


@pytest.fixture
def hosts():
    """For each host, what runs a command on it."""

    def ip(command):
        subprocess.run(["ip", *command.split()], check=True)

    names = [f"megarl-{os.getpid()}-{index}" for index in (0, 1)]
    for name in names:
        ip(f"netns add {name}")
    ip(f"link add wire netns {names[0]} type veth peer name wire netns {names[1]}")
    for name, address in zip(names, ADDRESSES, strict=True):
        ip(f"-n {name} address add {address}/24 dev wire")
        ip(f"-n {name} link set wire up")
        ip(f"-n {name} link set lo up")
    yield [["ip", "netns", "exec", name] for name in names]
    for name in names:
        ip(f"netns delete {name}")


def network_of(process):
    return Path(f"/proc/{process.pid}/ns/net").readlink()


def test_a_run_spans_two_nodes_that_strangers_cannot_enter(hosts, command, live_run, monkeypatch):
    token, script = secrets.token_hex(32), str(ROOT / "docker" / "node.sh")
    for name, value in {"RAY_AUTH_TOKEN": token, "MEGARL_HEAD": ADDRESSES[0], "MEGARL_NODES": "2"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.delenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", raising=False)  # left by a private Ray
    worker = psutil.Popen([*hosts[1], script, "worker"])
    try:
        settings = ["cluster.address=auto", "cluster.nodes=2", "run.steps=1000", "actor.pp=3"]
        settings += ["actor.first_stage_layers=1", "actor.last_stage_layers=1"]
        run = command(*live_run, *settings, launcher=[*hosts[0], script, "head"])
        run.until_step(4)
        far = set(worker.children(recursive=True))
        run.seen |= far
        networks = [network_of(run.writers(name)[0]) for name in ("actor-0", "actor-2", "engine-0")]
        assert networks == [network_of(run.process), network_of(worker), network_of(worker)]

        port = next(a for a in run.writers("engine-0")[0].cmdline() if a.startswith("--port=")).split("=")[1]
        ask = f"import requests; print(requests.post('http://{ADDRESSES[1]}:{port}/flush_cache').status_code)"
        assert subprocess.check_output([*hosts[0], "env", "-i", sys.executable, "-c", ask]) == b"401\n"
        join = [
            *hosts[1],
            "env",
            "RAY_AUTH_TOKEN=guess",
            "megarl",
            "doctor",
            f"cluster.address={ADDRESSES[0]}:6379",
        ]
        refusal = subprocess.run(join, capture_output=True, text=True)
        assert refusal.returncode == 2 and "RAY_AUTH_TOKEN" in refusal.stderr, refusal.stderr

        run.seen -= far
        status, output = run.end(signal.SIGUSR1)  # as Slurm warns
    finally:
        worker.terminate()
        worker.wait(60)
    assert not survivors(far, 90)  # Ray's agents spend a minute trying to reach the lost head
    assert status == 143 and "all-reduce: 2 ranks over gloo" in output, output
    metrics = read_metrics(run.run)
    assert all(step["rollout/logprob_gap"] < 1e-3 for step in metrics)
    assert (run.run / "checkpoints" / f"step_{metrics[-1]['step']:06}").is_dir()
    assert not [path for path in run.run.rglob("*") if path.is_file() and token.encode() in path.read_bytes()]
