#!/usr/bin/env bash
# Compiles Transformer Engine's torch extension into $VIRTUAL_ENV. Needs nvcc, but no GPU.
set -euo pipefail

# It is built against the cuDNN and NCCL that torch brought, since those are the ones loaded at run time.
nvidia=$(echo "$VIRTUAL_ENV"/lib/python3*/site-packages/nvidia)
export CUDNN_PATH=$nvidia/cudnn CPATH=$nvidia/cudnn/include:$nvidia/nccl/include

# constraints.txt pins the version, because 2.21.0 does not load against the cuBLAS that torch brings.
NVTE_PYTORCH_FORCE_BUILD=TRUE "$VIRTUAL_ENV/bin/uv" pip install --compile-bytecode --no-build-isolation \
    --constraints constraints.txt "$@" "transformer-engine[core_cu13,pytorch]"
