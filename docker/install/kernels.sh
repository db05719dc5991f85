#!/usr/bin/env bash
# Compiles Transformer Engine's torch extension and NVIDIA's Apex into $VIRTUAL_ENV. Needs nvcc, but no GPU.
set -euo pipefail
APEX=10417aceddd7d5d05d7cbf7b0fc2daad1105f8b4 # the `apex` on PyPI is an unrelated package

# Against the cuDNN and NCCL that torch brought, since those are the ones loaded at run time.
nvidia=$(echo "$VIRTUAL_ENV"/lib/python3*/site-packages/nvidia)
export CUDNN_PATH=$nvidia/cudnn CPATH=$nvidia/cudnn/include:$nvidia/nccl/include
install=("$VIRTUAL_ENV/bin/uv" pip install --no-build-isolation --constraints constraints.txt "$@")

# constraints.txt has the version: a newer one may want a cuBLAS that torch does not bring.
NVTE_PYTORCH_FORCE_BUILD=TRUE "${install[@]}" "transformer-engine[core_cu13,pytorch]"
# Optional: it lets the portable layers accumulate weight gradients inside their matrix products.
APEX_CPP_EXT=1 APEX_CUDA_EXT=1 "${install[@]}" --no-deps "git+https://github.com/NVIDIA/apex@$APEX"
