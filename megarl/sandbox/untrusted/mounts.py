"""Chooses the files that a program sees: the interpreter, its libraries, and the packages that are named.

No prefix is mounted whole, since a virtual environment may be the user's project, and projects live in
/usr/src too. Nor is site-packages, where the user's own package may hold the expected outputs.
"""

import functools
import importlib.util
import site
import sys
import sysconfig
from pathlib import Path

PYTHON = Path(sys.executable).resolve()  # the real one, behind a virtual environment's link
PACKAGES = "/packages"
_SYSTEM_LIBRARIES = ("/lib", "/lib64", "/usr/lib", "/usr/lib64", "/etc/ld.so.cache", "/etc/alternatives")
_DEVICES = ("/dev/null", "/dev/zero", "/dev/random", "/dev/urandom")


@functools.cache
def mount_options(packages: tuple[str, ...]) -> list[str]:
    """Returns bubblewrap's options for the files, all read-only, and for a few devices."""
    options = []
    prefix = Path(sys.base_prefix).resolve()
    stdlib = Path(sysconfig.get_path("stdlib")).resolve()
    wanted = {*map(Path, _SYSTEM_LIBRARIES), PYTHON, prefix / "lib", stdlib}
    shown = [path for path in sorted(wanted) if path.exists() and wanted.isdisjoint(path.parents)]
    for path in shown:
        options += _show(path, path)
    for folder in _site_packages():
        for path in shown:
            if folder.is_relative_to(path.resolve()):  # /lib may be a link to /usr/lib
                hidden = str(path / folder.relative_to(path.resolve()))
                options += ["--tmpfs", hidden, "--remount-ro", hidden]
    for package in packages:
        for path in package_paths(package):
            options += _show(path, Path(PACKAGES, path.name))
    options += ["--dir", "/dev", "--symlink", "/tmp", "/dev/shm"]
    for device in _DEVICES:
        options += ["--dev-bind", device, device]
    return options


def package_paths(name: str) -> list[Path]:
    """Returns a top-level package's folder or file, and its wheel's shared libraries, if it is installed."""
    spec = importlib.util.find_spec(name) if name.isidentifier() else None
    if spec is None or not spec.has_location:
        return []
    file = Path(str(spec.origin))
    path = file.parent if spec.submodule_search_locations else file
    return [path, *path.parent.glob(f"{name}.libs")]


def _show(source: Path, target: Path) -> list[str]:
    # Left to itself, bubblewrap would make the folders above readable by their owner alone.
    return ["--perms", "755", "--dir", str(target.parent), "--ro-bind", str(source), str(target)]


def _site_packages() -> list[Path]:
    folders = [*site.getsitepackages([sys.prefix, sys.base_prefix]), site.getusersitepackages()]
    folders += map(str, Path("/usr").glob("lib*/python*/*-packages"))  # those of the system's own Python
    return sorted({Path(folder).resolve() for folder in folders if Path(folder).is_dir()})
