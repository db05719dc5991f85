"""In a job's container, results must go to a mounted folder. The table of mounts is scripted."""

from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from megarl.cli.common import check_outlives_container
from megarl.cli.main import app
from megarl.errors import InputError


@pytest.fixture(autouse=True)
def container(tmp_path, monkeypatch):
    kinds = {"/": "overlay", tmp_path / "shared": "nfs", tmp_path / "memory": "tmpfs"}
    mounts = [SimpleNamespace(mountpoint=str(folder), fstype=kind) for folder, kind in kinds.items()]
    monkeypatch.setattr("psutil.disk_partitions", lambda all: mounts)
    monkeypatch.setenv("MEGARL_CONTAINER", "1")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "shared").mkdir()
    (tmp_path / "shared" / "way-out").symlink_to(tmp_path / "elsewhere")


@pytest.mark.parametrize("path", ["runs/a", "shared-too/a", "memory/a", "shared/way-out/a"])
def test_a_path_outside_the_mounted_folders_is_refused(path, monkeypatch):
    check_outlives_container("run.dir", "shared/runs/a")
    with pytest.raises(InputError, match=f"run.dir: {path} is inside the container"):
        check_outlives_container("run.dir", path)
    monkeypatch.delenv("MEGARL_CONTAINER")
    check_outlives_container("run.dir", path)


@pytest.mark.parametrize(
    "arguments", [["train"], ["sweep", "sweep.seeds=[0,1]"], ["eval", "--out", "samples.parquet"]]
)
def test_each_command_refuses_such_a_path_before_it_starts(arguments):
    result = CliRunner().invoke(app, [arguments[0], "cpu/demo", *arguments[1:]])
    assert isinstance(result.exception, InputError) and "inside the container" in str(result.exception)
