#!/usr/bin/env bash
# Makes $VIRTUAL_ENV, with the large packages and any others that are given, as constraints.txt pins them.
set -euo pipefail
python3 -m venv "$VIRTUAL_ENV"
"$VIRTUAL_ENV/bin/pip" install --no-cache-dir --constraint constraints.txt uv
"$VIRTUAL_ENV/bin/uv" pip install --compile-bytecode --constraints constraints.txt \
    megatron-core ray sglang torch "$@"
