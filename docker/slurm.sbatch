#!/usr/bin/env bash
#SBATCH --job-name=megarl
#SBATCH --exclusive
#SBATCH --ntasks-per-node=1
#SBATCH --propagate=NONE
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=USR1@1800
#
#   sbatch --nodes=8 --gpus-per-node=8 --time=24:00:00 docker/slurm.sbatch RECIPE [key=value ...]
#
# Submit it from a folder that all nodes see, with megarl on the PATH or an image for Pyxis in MEGARL_IMAGE.
# At the signal, which must leave time for a step and a save, the run stops and the job is queued again.
# --propagate keeps the login node's limits on open files and locked memory out of the job.
set -uo pipefail

RAY_AUTH_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
export RAY_AUTH_TOKEN MEGARL_HEAD=${MEGARL_HEAD:-$SLURMD_NODENAME} MEGARL_NODES=$SLURM_JOB_NUM_NODES
launch=(srun --cpu-bind=none)
if [[ ${MEGARL_IMAGE:-} ]]; then
    # The cache holds models and compiled kernels, which would otherwise go with the container.
    export XDG_CACHE_HOME=${XDG_CACHE_HOME:-$HOME/.cache}
    mkdir -p "$XDG_CACHE_HOME"
    launch+=(--container-image="$MEGARL_IMAGE" --container-workdir="$PWD")
    launch+=(--container-mounts="$PWD:$PWD,$XDG_CACHE_HOME:$XDG_CACHE_HOME")
fi

if ((workers = MEGARL_NODES - 1)); then
    "${launch[@]}" --nodes="$workers" --ntasks="$workers" --exclude="$SLURMD_NODENAME" megarl-node worker &
fi
"${launch[@]}" --nodes=1 --ntasks=1 --nodelist="$SLURMD_NODENAME" \
    megarl-node head megarl train "$@" cluster.address=auto cluster.nodes="$MEGARL_NODES"
status=$?

if ((status == 143)); then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
