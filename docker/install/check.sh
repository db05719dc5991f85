#!/usr/bin/env bash
# Imports what the image has installed, so that versions that do not go together fail its build.
# Needs no GPU and no driver. The checks that need a GPU are in `megarl doctor`.
set -euo pipefail

# The toolkit's stub stands in for the driver's library: it has every symbol, and reports no device.
stubs=$(mktemp -d)
trap 'rm -rf "$stubs"' EXIT
ln -s "${CUDA_HOME:-/usr/local/cuda}/lib64/stubs/libcuda.so" "$stubs/libcuda.so.1"
export LD_LIBRARY_PATH=$stubs${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}

python=("$VIRTUAL_ENV/bin/python" -P)

# Each module is imported directly, because Megatron and `import transformer_engine` hide an ImportError.
modules=(transformer_engine.pytorch fla.modules.causal_conv1d fla.ops.gated_delta_rule
    megarl.workers.trainer_worker sglang.srt.entrypoints.http_server megarl.controller.runs)
if "$VIRTUAL_ENV/bin/uv" pip show --quiet apex; then
    modules+=(fused_weight_gradient_mlp_cuda amp_C apex.optimizers)
fi
for module in "${modules[@]}"; do
    echo "importing $module"
    # torch comes first, as in a run, so that the module must work with its cuBLAS and not the toolkit's.
    "${python[@]}" -c "import torch, $module"
done
echo "importing Megatron's model and optimizer"
"${python[@]}" "$(dirname "$0")/check_megatron.py"
