#!/usr/bin/env bash
# Python, a compiler for the kernels, InfiniBand's libraries, and the code reward's sandbox.
# KubeRay's probes call wget.
set -euo pipefail
apt-get update
DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
    bubblewrap build-essential ca-certificates git ibverbs-providers libibverbs1 libnuma1 librdmacm1 \
    python3-dev python3-venv wget
rm -rf /var/lib/apt/lists/*
