"""The environment of each role on GPUs, and the toolkit in it."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from megarl.cluster import cuda_toolkit
from megarl.cluster.role_variables import check_role_variables, role_env
from megarl.config import load_config
from megarl.errors import InputError

ALLOCATOR = "PYTORCH_CUDA_ALLOC_CONF"
NAMED = {"CUDA_HOME": "/opt/cuda"}


def env_of(role, *overrides, on_gpu=True, **inherited):
    inherited |= NAMED
    return inherited | role_env(load_config(None, list(overrides)), role, inherited, on_gpu=on_gpu)


def test_trainers_get_megatrons_variables_and_engines_do_not():
    for role in ("actor", "critic"):
        env = env_of(role)
        assert (env["CUDA_DEVICE_MAX_CONNECTIONS"], env[ALLOCATOR]) == ("1", "expandable_segments:True")
        assert env["PATH"].startswith("/opt/cuda/bin:")
    assert not {"CUDA_DEVICE_MAX_CONNECTIONS", ALLOCATOR} & env_of("rollout").keys()
    assert ALLOCATOR not in env_of("actor", PYTORCH_ALLOC_CONF="max_split_size_mb:64")


def test_the_role_overrides_the_cluster_which_overrides_the_node_and_the_default():
    name = "CUDA_DEVICE_MAX_CONNECTIONS"
    settings = [f"cluster.env.{name}=4", f"critic.env.{name}=8"]
    assert env_of("actor", **{name: "2"})[name] == "2"
    assert [env_of(role, *settings, **{name: "2"})[name] for role in ("actor", "critic")] == ["4", "8"]
    for on_gpu in (True, False):
        found = [env_of(role, "rollout.env.X=1", on_gpu=on_gpu).get("X") for role in ("rollout", "actor")]
        assert found == ["1", None]


def test_only_colocated_engines_lose_the_clusters_expandable_segments():
    shared = f"cluster.env.{ALLOCATOR}=expandable_segments:True"
    assert env_of("rollout", shared)[ALLOCATOR].endswith("True")
    assert env_of("rollout", shared, "cluster.colocate=true")[ALLOCATOR].endswith("False")
    assert env_of("actor", shared, "cluster.colocate=true")[ALLOCATOR].endswith("True")


def test_variables_that_would_break_the_sync_are_refused():
    def check(*overrides):
        check_role_variables(load_config(None, list(overrides)))

    with pytest.raises(InputError, match=r"actor\.env\.NCCL_NVLS_ENABLE: .* set it in cluster\.env"):
        check("actor.env.NCCL_NVLS_ENABLE=1")
    check("actor.env.NCCL_NVLS_ENABLE=1", "rollout.env.NCCL_NVLS_ENABLE=1")
    check("actor.env.NCCL_NVLS_ENABLE=1", "cluster.colocate=true")
    with pytest.raises(InputError, match="colocated engines cannot have expandable segments"):
        check(f"rollout.env.{ALLOCATOR}=expandable_segments:True", "cluster.colocate=true")


@pytest.mark.parametrize(("runtime", "taken"), [("libcudart.so.13", True), ("libcudart.so.12", False)])
def test_the_hosts_toolkit_is_taken_if_it_is_for_torchs_cuda(tmp_path, monkeypatch, runtime, taken):
    monkeypatch.setattr(cuda_toolkit, "_USUAL_HOME", tmp_path / "absent")
    for path in (tmp_path / "bin" / "nvcc", tmp_path / "lib64" / runtime):
        path.parent.mkdir()
        path.touch(0o755)
    env = cuda_toolkit.toolkit_env({"PATH": str(tmp_path / "bin"), "XDG_CACHE_HOME": str(tmp_path)})
    assert (Path(env["CUDA_HOME"]) == tmp_path) == taken


def test_without_wheels_only_the_venvs_programs_are_added(monkeypatch):
    monkeypatch.setattr(cuda_toolkit, "_runtime_of_torch", lambda: None)
    env = cuda_toolkit.toolkit_env({"PATH": "/nowhere"})
    assert list(env) == ["PATH"] and shutil.which("ninja", path=env["PATH"])


@pytest.mark.skipif(not shutil.which("g++"), reason="nvcc needs a host compiler")
def test_the_wheels_alone_compile_link_and_load_a_kernel(tmp_path, monkeypatch):
    """With the commands of SGLang and FlashInfer, on a host that has no toolkit."""
    monkeypatch.setattr(cuda_toolkit, "_installed_toolkit", lambda *_: None)
    env = cuda_toolkit.toolkit_env({"PATH": os.defpath, "XDG_CACHE_HOME": str(tmp_path)})
    (tmp_path / "kernel.cu").write_text(
        "#include <cuda/std/cstdint>\n"
        "__global__ void fill(cuda::std::int32_t* out) { *out = 1; }\n"
        "void launch(int* out) { fill<<<1, 1>>>(out); }\n"
    )
    script = """
        command -v ninja
        "$CUDA_HOME/bin/nvcc" -arch=sm_90 -Xcompiler -fPIC -c kernel.cu
        g++ -shared kernel.o -L"$CUDA_HOME/lib64" -lcudart -o kernel.so
        ldd kernel.so | grep libcudart
    """
    result = subprocess.run(["sh", "-ec", script], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    ninja, runtime = result.stdout.splitlines()
    assert Path(ninja).with_name("python").exists() and env["CUDA_HOME"] in runtime
