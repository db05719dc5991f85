"""docker/node.sh, with scripts in place of `ray` and `megarl`. test_nodes.py runs it with the real ones."""

import os
import resource
import subprocess
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "docker" / "node.sh"
PROGRAMS = {
    "ray": 'env >"$SEEN"; echo "FILES=$(ulimit -n)" >>"$SEEN"; echo "Ray runtime started"; exec sleep 60',
    "megarl": 'echo "$@"',
}


def test_ray_gets_all_open_files_and_caches_that_outlive_its_home(tmp_path):
    for name, body in PROGRAMS.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    env = {
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
        "HOME": str(tmp_path),
        "SEEN": str(tmp_path / "seen"),
        "RAY_AUTH_TOKEN": "secret",
        "MEGARL_HEAD": "127.0.0.1",
    }
    command = ["bash", "-c", 'ulimit -S -n 256; exec "$0" head megarl train', SCRIPT]
    doctor, train = subprocess.check_output(command, env=env, text=True).splitlines()
    assert doctor.startswith("doctor --quick ") and train == "train"

    seen = dict(line.split("=", 1) for line in (tmp_path / "seen").read_text().splitlines())
    assert int(seen["FILES"]) == resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    assert seen["MEGARL_HOME"] == str(tmp_path) and not Path(seen["HOME"]).exists()
    for name in ("SGLANG_CACHE_DIR", "SGLANG_JIT_CACHE_DIR", "TRITON_HOME", "TORCHINDUCTOR_CACHE_DIR"):
        assert Path(seen[name]).is_relative_to(tmp_path / ".cache")
