#!/usr/bin/env bash
# Runs one node of a Ray cluster. It is installed as `megarl-node`.
usage() {
    cat >&2 <<'END'
usage: megarl-node head COMMAND...   start the cluster, wait for its nodes, check them, run the command
       megarl-node worker            join it

RAY_AUTH_TOKEN       a secret that all nodes share, such as the output of `openssl rand -hex 32`
MEGARL_HEAD          the head's name or address, on the network that the run is to use
MEGARL_NODES         how many nodes there are, with the head (1)
MEGARL_PORT          the head's port (6379)
MEGARL_WAIT          seconds that the nodes wait for each other (600)
MEGARL_IGNORE_USR1   if set, only INT and TERM stop the command
END
    refuse "$1"
}
refuse() {
    echo "error: $1" >&2
    exit 2
}

set -euo pipefail
role=${1:-}
[[ $role == worker && $# == 1 || $role == head && $# -gt 1 ]] || usage "give the role: head with a command, or worker"
[[ ${RAY_AUTH_TOKEN:-} ]] || usage "RAY_AUTH_TOKEN is not set"
[[ ${MEGARL_HEAD:-} ]] || usage "MEGARL_HEAD is not set"
shift
nodes=${MEGARL_NODES:-1} port=${MEGARL_PORT:-6379} patience=${MEGARL_WAIT:-600}

# Before a job's time limit, Slurm sends USR1 to all its processes. Ray's must ignore it, and inherit that.
trap '' USR1

until [[ $role == head ]] || (: <"/dev/tcp/$MEGARL_HEAD/$port") 2>/dev/null; do
    ((SECONDS < patience)) || refuse "no head answers at $MEGARL_HEAD:$port"
    sleep 1
done
# This node's address is the one from which it reaches the head. No packet is sent to find it.
address=$(python3 -c 'import socket, sys
with socket.socket(type=socket.SOCK_DGRAM) as probe:
    probe.connect((sys.argv[1], 9))
    print(probe.getsockname()[0])' "$MEGARL_HEAD" 2>/dev/null) || refuse "MEGARL_HEAD: cannot reach $MEGARL_HEAD"
[[ $nodes == 1 || $address != 127.* ]] || refuse "MEGARL_HEAD: $MEGARL_HEAD is a loopback address here; give one that the other nodes can reach"

export RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0 RAY_process_group_cleanup_enabled=true
[[ $address != 127.* ]] || export RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 # binds to loopback alone
if [[ $role == head ]]; then
    place=(--head --port="$port" --include-dashboard=false)
    export RAY_ADDRESS=$address:$port
else
    place=(--address="$MEGARL_HEAD:$port")
fi

# Every response in flight holds a socket, and the usual soft limit is 1,024.
ulimit -S -n "$(ulimit -H -n)"

# Ray gets a throwaway HOME below, and workers restore this one. Models and compiled kernels all go
# into one cache folder, so that a container keeps them with one volume.
export MEGARL_HOME=$HOME
export XDG_CACHE_HOME=${XDG_CACHE_HOME:-$HOME/.cache}
# Nodes often share that folder. Each compiles into its own part of it, since compilers race on shared files.
kernels=$XDG_CACHE_HOME/megarl/kernels/$(uname -n)
for name in CUDA_CACHE_PATH EP_JIT_CACHE_DIR FLASHINFER_WORKSPACE_BASE SGLANG_CACHE_DIR SGLANG_JIT_CACHE_DIR \
    TILELANG_CACHE_DIR TORCH_EXTENSIONS_DIR TORCHINDUCTOR_CACHE_DIR TRITON_HOME TVM_FFI_CACHE_DIR; do
    export "$name=${!name:-$kernels/${name,,}}"
done

# Without this file in its HOME, Ray asks cloud metadata addresses where it runs.
home=$(mktemp -d)
echo '{}' >"$home/ray_bootstrap_config.yaml"
touch "$home/output" # it is read below, perhaps before Ray has opened it
HOME=$home ray start "${place[@]}" --node-ip-address="$address" --block >"$home/output" 2>&1 &
ray=$!
trap 'kill "$ray" 2>/dev/null && wait "$ray" || true; rm -rf "$home"' EXIT

ray_failed() {
    cat "$home/output" >&2
    exit 1
}
until grep --quiet "Ray runtime started" "$home/output"; do
    kill -0 "$ray" 2>/dev/null || ray_failed
    sleep 0.5
done
if [[ $role == worker ]]; then
    echo "$address has joined $MEGARL_HEAD:$port" >&2
    wait "$ray" || ray_failed
    exit
fi

# Standard output is the command's alone, since it may be JSON.
megarl doctor --quick --wait "$patience" cluster.address=auto cluster.nodes="$nodes" >&2
"$@" &
command=$!
# The command saves and stops on TERM. Ray must outlive it.
stop_signals=(INT TERM)
[[ ${MEGARL_IGNORE_USR1:-} ]] || stop_signals+=(USR1)
trap 'kill "$command" 2>/dev/null || true' "${stop_signals[@]}"
while kill -0 "$command" 2>/dev/null; do
    wait "$command" || true
done
wait "$command"
