#!/usr/bin/env bash
# Compiles NVIDIA's Apex into $VIRTUAL_ENV, from the URL or folder in $APEX. Needs nvcc, but no GPU.
# Apex is optional: it lets the portable layers accumulate weight gradients inside their matrix products.
set -euo pipefail
[[ ${APEX?give the source of Apex, or an empty value to leave it out} ]] || exit 0
APEX_CPP_EXT=1 APEX_CUDA_EXT=1 "$VIRTUAL_ENV/bin/uv" pip install --compile-bytecode --no-build-isolation \
    --no-deps "$@" "$APEX"
