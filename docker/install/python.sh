#!/usr/bin/env bash
# Makes $VIRTUAL_ENV, with the large packages as constraints.txt pins them. KubeRay needs Ray's dashboard.
set -euo pipefail
python3 -m venv "$VIRTUAL_ENV"
"$VIRTUAL_ENV/bin/pip" install --no-cache-dir uv
"$VIRTUAL_ENV/bin/uv" pip install --compile-bytecode --constraints constraints.txt \
    megatron-core 'ray[default]' sglang torch cmake ninja pybind11 setuptools wheel
