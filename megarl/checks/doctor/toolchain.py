"""Builds and runs a CUDA program with ninja and nvcc, which is how an engine builds its kernels."""

import os
import shutil
import subprocess
from pathlib import Path

from megarl.config import Config
from megarl.errors import RunError

_SOURCE = """
#include <cstdio>
#include <cuda_bf16.h>
__global__ void clear(__nv_bfloat16 *number) { *number = 0.0f; }
int main() { int version; cudaRuntimeGetVersion(&version); printf("%d", version); }
"""
_BUILD = """
rule nvcc
  command = "$$NVCC" --cudart=shared $in -o $out
build program: nvcc program.cu
"""


def compile_and_run(config: Config, folder: Path) -> str:
    nvcc = str(Path(os.environ["CUDA_HOME"], "bin", "nvcc")) if "CUDA_HOME" in os.environ else "nvcc"
    missing = [tool for tool in ("ninja", nvcc) if shutil.which(tool) is None]
    if missing:
        raise RunError(f"an engine would not find {', '.join(missing)}")
    (folder / "program.cu").write_text(_SOURCE)
    (folder / "build.ninja").write_text(_BUILD)
    _run("ninja", folder, NVCC=nvcc)
    major, minor = divmod(int(_run("./program", folder)) // 10, 100)
    return f"{nvcc} builds a program that loads libcudart {major}.{minor}"


def _run(program: str, folder: Path, **variables: str) -> str:
    env = os.environ | variables
    result = subprocess.run([program], cwd=folder, env=env, capture_output=True, text=True, errors="replace")
    if result.returncode:
        raise RunError(f"{program} failed: {(result.stdout + result.stderr)[-1000:]}")
    return result.stdout
