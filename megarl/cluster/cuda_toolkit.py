"""Finds the CUDA toolkit for the libraries that compile kernels as they run: SGLang, FlashInfer, DeepEP."""

import hashlib
import importlib.util
import os
import shutil
import sysconfig
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

_USUAL_HOME = Path("/usr/local/cuda")


def toolkit_env(environ: Mapping[str, str]) -> dict[str, str]:
    """Returns the variables with which a process finds `ninja`, `nvcc` and `libcudart`.

    They work even if the virtual environment is not activated. The toolkit is the one that `environ` names,
    or else this host's if it matches torch's CUDA version, or else the one in NVIDIA's wheels.
    """
    programs = [sysconfig.get_path("scripts"), environ.get("PATH", os.defpath)]
    runtime = _runtime_of_torch()
    if runtime is None:
        return {"PATH": _search_path(*programs)}
    # torch_memory_saver is preloaded, so its libcudart must be found before torch has loaded one.
    env = {"LD_LIBRARY_PATH": _search_path(environ.get("LD_LIBRARY_PATH"), runtime.parent)}
    home = environ.get("CUDA_HOME") or environ.get("CUDA_PATH") or _installed_toolkit(environ, runtime.name)
    if home is None:
        home = runtime.parents[1]
        env["LIBRARY_PATH"] = _search_path(environ.get("LIBRARY_PATH"), _folder_for_linker(runtime, environ))
        # The wheels' nvcc is of a later minor version than their headers, which CCCL takes for a mistake.
        flags = environ.get("NVCC_APPEND_FLAGS", "").split()
        env["NVCC_APPEND_FLAGS"] = " ".join([*flags, "-DCCCL_DISABLE_CTK_COMPATIBILITY_CHECK"])
    return env | {"CUDA_HOME": str(home), "PATH": _search_path(Path(home, "bin"), *programs)}


def _runtime_of_torch() -> Path | None:
    """Returns the libcudart in the wheels that torch comes with. A torch from conda or source has none."""
    wheels = importlib.util.find_spec("nvidia")
    folders = (wheels and wheels.submodule_search_locations) or []
    return max(
        (path for folder in folders for path in Path(folder).glob("cu*/lib/libcudart.so.*")), default=None
    )


def _installed_toolkit(environ: Mapping[str, str], runtime_name: str) -> Path | None:
    """Returns the home of this host's toolkit, if it has the same libcudart as torch."""
    nvcc = shutil.which("nvcc", path=environ.get("PATH", os.defpath))
    homes = [Path(nvcc).resolve().parents[1], _USUAL_HOME] if nvcc else [_USUAL_HOME]
    for home in homes:
        if (home / "bin" / "nvcc").exists() and (home / "lib64" / runtime_name).exists():
            return home
    return None


def _folder_for_linker(runtime: Path, environ: Mapping[str, str]) -> Path:
    """Returns a folder that holds a `libcudart.so`, which `-lcudart` needs and the wheel lacks."""
    cache = environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    folder = Path(cache, "megarl", "cudart-" + hashlib.sha256(bytes(runtime)).hexdigest()[:12])
    folder.mkdir(parents=True, exist_ok=True)
    with suppress(FileExistsError):
        (folder / "libcudart.so").symlink_to(runtime)
    return folder


def _search_path(*parts: str | Path | None) -> str:
    return os.pathsep.join(str(part) for part in parts if part)
