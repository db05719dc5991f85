#!/usr/bin/env bash
#SBATCH --job-name=megarl
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --ntasks-per-node=1
#SBATCH --propagate=NONE
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=USR1@1800
#
#   sbatch --nodes=8 --gpus-per-node=8 --time=24:00:00 docker/slurm.sbatch [train|sweep|eval] RECIPE [key=value ...]
#
# Submit it from a folder that all nodes see, with megarl on the PATH or an image for Pyxis in MEGARL_IMAGE.
# The container sees that folder, the cache, HF_HOME, and the mounts in MEGARL_MOUNTS: /data:/data:ro,/runs:/runs
# At --signal, training saves and stops, and the job is queued again. Leave time for a step and a checkpoint.
# --mem=0 asks for all of a node's memory, which --exclusive alone does not.
# --propagate keeps the login node's limits on open files and locked memory out of the job.
set -uo pipefail
refuse() {
    echo "error: $1" >&2
    exit 2
}

command=train
case ${1:-} in train | sweep | eval) command=$1 && shift ;; esac
(($#)) || refuse "usage: sbatch docker/slurm.sbatch [train|sweep|eval] RECIPE [key=value ...]"

RAY_AUTH_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
export RAY_AUTH_TOKEN MEGARL_HEAD=${MEGARL_HEAD:-$SLURMD_NODENAME} MEGARL_NODES=$SLURM_JOB_NUM_NODES
settings=(cluster.address=auto)
# A sweep's runs each take the nodes that the recipe gives them, so that several can run at once.
[[ $command == sweep ]] || settings+=(cluster.nodes="$MEGARL_NODES")
# An evaluation has nothing to save, and would only begin again. It runs until the time limit.
[[ $command != eval ]] || export MEGARL_IGNORE_USR1=1

launch=(srun --cpu-bind=none)
if [[ ${MEGARL_IMAGE:-} ]]; then
    # The caches hold models and compiled kernels, which would otherwise go with the container.
    export XDG_CACHE_HOME=${XDG_CACHE_HOME:-$HOME/.cache} MEGARL_CONTAINER=1
    mounts=$PWD:$PWD
    for cache in "$XDG_CACHE_HOME" ${HF_HOME:+"$HF_HOME"}; do
        mkdir -p "$cache"
        mounts+=,$cache:$cache
    done
    launch+=(--container-image="$MEGARL_IMAGE" --container-workdir="$PWD")
    launch+=(--container-mounts="$mounts${MEGARL_MOUNTS:+,$MEGARL_MOUNTS}")
elif [[ ${MEGARL_MOUNTS:-} ]]; then
    refuse "MEGARL_MOUNTS is set, but there is no container to mount into: set MEGARL_IMAGE"
fi

if ((workers = MEGARL_NODES - 1)); then
    "${launch[@]}" --nodes="$workers" --ntasks="$workers" --exclude="$SLURMD_NODENAME" megarl-node worker &
fi
"${launch[@]}" --nodes=1 --ntasks=1 --nodelist="$SLURMD_NODENAME" \
    megarl-node head megarl "$command" "$@" "${settings[@]}"
status=$?

if [[ $status == 143 && $command != eval ]]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
