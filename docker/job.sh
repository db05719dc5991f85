#!/usr/bin/env bash
# Lets any pod of a RayJob stop the run, and wait until it has saved. It is installed as `megarl-job`.
# The pods talk through files, since Kubernetes may already have removed the service that leads to the head.
usage() {
    cat >&2 <<'END'
usage: megarl-job run COMMAND...   run the command, and send it TERM when a pod asks
       megarl-job stop             ask the command to stop, and wait until it has ended

MEGARL_JOB_DIR    a folder that all pods share, and no other job uses
MEGARL_JOB_WAIT   seconds without a heartbeat from the head after which `stop` gives up waiting (120)
END
    echo "error: $1" >&2
    exit 2
}

set -euo pipefail
action=${1:-}
[[ $action == stop && $# == 1 || $action == run && $# -gt 1 ]] || usage "give the action: run with a command, or stop"
[[ ${MEGARL_JOB_DIR:-} ]] || usage "MEGARL_JOB_DIR is not set"
shift
# The signals are in the files' contents, because NFS may serve stale directory listings and timestamps.
request=$MEGARL_JOB_DIR/stop heartbeat=$MEGARL_JOB_DIR/heartbeat

if [[ $action == stop ]]; then
    [[ -e $heartbeat ]] || exit 0 # nothing runs
    echo stop >"$request" || true # it fails if the run has just ended, or the disk is full
    last='' changed=$SECONDS
    while beat=$(cat "$heartbeat" 2>/dev/null); do
        [[ $beat == "$last" ]] || last=$beat changed=$SECONDS
        ((SECONDS - changed < ${MEGARL_JOB_WAIT:-120})) || break
        sleep 1
    done
    exit 0
fi

mkdir -p "$MEGARL_JOB_DIR"
: >"$request"
echo started >"$heartbeat"
trap 'rm -f "$request" "$heartbeat"; rmdir "$MEGARL_JOB_DIR" 2>/dev/null || true' EXIT

"$@" &
command=$!
# Ray stops a job by sending TERM to each of its processes. This one must go on until the command has saved.
must_stop='' is_stopping=''
trap 'must_stop=1' INT TERM
while kill -0 "$command" 2>/dev/null; do
    echo "$SECONDS" >"$heartbeat" || true
    if [[ ! $is_stopping ]] && { [[ $must_stop ]] || grep --quiet stop "$request"; }; then
        is_stopping=1
        kill "$command" 2>/dev/null || true
    fi
    sleep 1 || true
done
wait "$command"
