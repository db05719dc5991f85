"""Tests the launch files for Slurm and KubeRay, with scripts in place of `srun`, `scontrol` and the run."""

import os
import shlex
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import yaml

from megarl.analysis.sweeps.grid import read_sweep
from megarl.config import load_config
from megarl.config.loading import read_tree

DOCKER = Path(__file__).parents[2] / "docker"
RECIPE = "cluster/llama3.3-70b-grpo"


@pytest.fixture
def sbatch(tmp_path):
    """Runs the script as a job of 8 nodes. Returns its result, and the arguments that each program got."""
    programs = {
        "srun": 'case "$*" in *worker) role=worker;; *) role=head;; esac\n'
        'printf "%s\\n" "$@" >$role; env >$role.env; exit $STATUS',
        "scontrol": 'printf "%s\\n" "$@" >scontrol.call',
    }
    (tmp_path / "bin").mkdir()
    for name, body in programs.items():
        (tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / "bin" / name).chmod(0o755)

    def run(*arguments, status=0, **variables):
        env = {"PATH": f"{tmp_path}/bin:{os.defpath}", "HOME": str(tmp_path), "STATUS": str(status)}
        env |= {"SLURMD_NODENAME": "node1", "SLURM_JOB_NUM_NODES": "8", "SLURM_JOB_ID": "7", **variables}
        command = ["bash", DOCKER / "slurm.sbatch", *arguments]
        result = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True)
        files = [path for path in tmp_path.iterdir() if path.is_file()]
        return result, {path.name: path.read_text().splitlines() for path in files}

    return run


def after(words, word):
    return words[words.index(word) + 1 :]


@pytest.mark.parametrize(("given", "command"), [([], "train"), (["train"], "train"), (["eval"], "eval")])
def test_slurm_gives_a_run_or_an_evaluation_all_nodes(sbatch, given, command):
    result, calls = sbatch(*given, RECIPE, "run.dir=my runs", "cluster.nodes=2")
    assert result.returncode == 0 and "scontrol.call" not in calls
    assert {"--nodes=7", "--exclude=node1"} < set(calls["worker"]) and "--nodelist=node1" in calls["head"]

    name, recipe, *settings = after(calls["head"], "megarl")
    config = load_config(recipe, settings)
    assert name == command and Path(config.run.dir).name == "my runs"
    assert (config.cluster.address, config.cluster.nodes) == ("auto", 8)


def test_slurm_gives_each_run_of_a_sweep_only_the_nodes_of_its_recipe(sbatch):
    _, calls = sbatch("sweep", "cluster/qwen3-8b-grpo", "sweep.seeds=[0,1]")
    name, recipe, *settings = after(calls["head"], "megarl")
    _, cells = read_sweep(read_tree(recipe, settings), "runs")
    assert name == "sweep"
    assert [(run.cluster.address, run.cluster.nodes) for run in cells["base"]] == [("auto", 1)] * 2


@pytest.mark.parametrize("command", ["train", "sweep", "eval"])
@pytest.mark.parametrize("status", [1, 143])
def test_slurm_requeues_only_a_job_that_saved_and_stopped(sbatch, command, status):
    result, calls = sbatch(command, RECIPE, status=status)
    assert result.returncode == status
    assert calls.get("scontrol.call") == (["requeue", "7"] if status == 143 and command != "eval" else None)
    assert ("MEGARL_IGNORE_USR1=1" in calls["head.env"]) == (command == "eval")


def test_slurm_mounts_the_same_folders_on_every_node(sbatch, tmp_path):
    models = tmp_path / "my models"
    _, calls = sbatch(RECIPE, MEGARL_IMAGE="megarl.sqsh", MEGARL_MOUNTS="/a:/b:ro,/c:/c", HF_HOME=str(models))
    own = [f"{folder}:{folder}" for folder in (tmp_path, tmp_path / ".cache", models)]
    for role in ("head", "worker"):
        assert f"--container-mounts={','.join(own)},/a:/b:ro,/c:/c" in calls[role]
    assert models.is_dir() and "MEGARL_CONTAINER=1" in calls["head.env"]


@pytest.mark.parametrize(
    ("arguments", "variables", "cause"),
    [([], {}, "usage"), (["sweep"], {}, "usage"), ([RECIPE], {"MEGARL_MOUNTS": "/a:/a"}, "MEGARL_IMAGE")],
)
def test_slurm_refuses_bad_arguments_before_it_starts_anything(sbatch, arguments, variables, cause):
    result, calls = sbatch(*arguments, **variables)
    assert result.returncode == 2 and cause in result.stderr and not calls


def test_the_ray_job_requests_the_resources_that_its_recipe_assumes():
    job = yaml.safe_load((DOCKER / "rayjob.yaml").read_text())["spec"]
    recipe, *settings = after(shlex.split(job["entrypoint"]), "train")
    cluster = load_config(recipe, settings).cluster
    [workers] = job["rayClusterSpec"]["workerGroupSpecs"]
    assert workers["replicas"] + 1 == cluster.nodes
    for group in (job["rayClusterSpec"]["headGroupSpec"], workers):
        pod = group["template"]["spec"]
        [container] = pod["containers"]
        requests, limits = container["resources"]["requests"], container["resources"]["limits"]
        assert requests["memory"] == limits["memory"] == f"{cluster.host_memory_gb:.0f}Gi"
        assert requests["cpu"] >= limits["nvidia.com/gpu"] == cluster.gpus_per_node
        env = {variable["name"]: variable.get("value") for variable in container["env"]}
        assert int(env["RAY_JOB_STOP_WAIT_TIME_S"]) == pod["terminationGracePeriodSeconds"]
        assert container["lifecycle"]["preStop"]["exec"]["command"] == ["megarl-job", "stop"]


# Like a run, it goes on for a while after SIGTERM, and then saves.
SAVING = """
import pathlib, signal, sys, time
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
print("started", flush=True)
signal.sigwait([signal.SIGTERM])
time.sleep(1.5)
pathlib.Path("saved").touch()
sys.exit(143)
"""


@pytest.fixture
def job(tmp_path):
    """Starts `megarl-job` with these arguments."""
    started = []

    def start(*arguments, **variables):
        env = os.environ | {"MEGARL_JOB_DIR": str(tmp_path / "jobs" / "one"), **variables}
        command = [DOCKER / "job.sh", *arguments]
        started.append(psutil.Popen(command, env=env, cwd=tmp_path, stdout=subprocess.PIPE))
        return started[-1]

    yield start
    for process in started:
        if process.poll() is None:
            for member in (*process.children(recursive=True), process):
                member.kill()


@pytest.mark.parametrize("is_deleted", [False, True], ids=["evicted", "deleted"])
def test_the_prestop_hook_of_every_pod_waits_until_the_run_has_saved(job, tmp_path, is_deleted):
    run = job("run", sys.executable, "-c", SAVING)
    assert run.stdout.readline() == b"started\n"
    if is_deleted:  # Ray's job supervisor signals every process of the job
        for process in (run, *run.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                process.terminate()
    for hook in [job("stop"), job("stop")]:
        assert hook.wait(60) == 0 and (tmp_path / "saved").exists()
    assert run.wait(60) == 143 and not list((tmp_path / "jobs").iterdir())


def test_the_prestop_hook_returns_if_the_run_has_ended(job):
    assert job("run", "sh", "-c", "exit 3").wait(60) == 3
    assert job("stop").wait(60) == 0


def test_the_prestop_hook_does_not_wait_for_a_lost_head(job):
    run = job("run", sys.executable, "-c", SAVING)
    assert run.stdout.readline() == b"started\n"
    run.suspend()
    assert job("stop", MEGARL_JOB_WAIT="1").wait(60) == 0
