"""Which run folder a stored config stands for."""

import shutil
from pathlib import Path

import pytest

from megarl.config import load_config
from megarl.metrics.trackers.wandb_tracker import wandb_id
from megarl.runs.resuming import find_start
from tests.support.stored_runs import DATA, samples, store_run

BATCH = samples([(None, [(1, 2), (0, 3)])])
RELEASES = Path(__file__).parents[1] / "releases"


@pytest.fixture
def original(tmp_path):
    return store_run(store_run(tmp_path / "original", BATCH, steps=1), BATCH, "actor.lr=0.1")


@pytest.mark.parametrize("relocate", [shutil.copytree, shutil.move])
def test_a_stored_config_means_the_folder_that_it_lies_in(original, tmp_path, monkeypatch, relocate):
    relocate(original, new := tmp_path / "new")
    shutil.copy(new / "config.yaml", new / "edited.yaml")
    (new / "logs" / "superseded-1").mkdir()
    shutil.copy(new / "config.yaml", new / "logs" / "superseded-1")
    for directory, file in (
        (tmp_path, "new/config.yaml"),
        (new, "config.yaml"),
        (new / "logs", "../config.yaml"),
        (new, "edited.yaml"),
        (new, "settings/until_step_000001.yaml"),
        (new, "logs/superseded-1/config.yaml"),
    ):
        monkeypatch.chdir(directory)
        config = load_config(file)
        assert config.run.dir == str(new), file
        assert (
            find_start(config, Path(config.run.dir), DATA).checkpoint == new / "checkpoints" / "step_000002"
        )


@pytest.mark.parametrize("file", sorted(RELEASES.glob("*/*/config.yaml")), ids=lambda file: file.parent.name)
def test_an_earlier_releases_config_means_the_folder_that_it_lies_in(file, tmp_path):
    assert load_config(file).run.dir == str(file.parent.resolve())
    (tmp_path / "child.yaml").write_text(f"extends: {file}")
    assert load_config(tmp_path / "child.yaml").run.dir is None


def test_a_recipe_made_from_a_stored_config_has_its_own_folder_unless_it_names_one(original, tmp_path):
    def folder(text, *overrides):
        (tmp_path / "mine.yaml").write_text(text)
        config = load_config(tmp_path / "mine.yaml", overrides)
        assert config.actor.lr == 0.1
        return config.run.dir

    child, copy = "extends: original/config.yaml\n", (original / "config.yaml").read_text()
    assert folder(child) is None and folder(copy) is None
    assert folder(f"{child}run: {{dir: {original}}}") == folder(copy, f"run.dir={original}") == str(original)
    assert folder(copy.replace(f"dir: {original}", "dir: /elsewhere")) == "/elsewhere"
    assert load_config(original / "config.yaml", ["run.dir=/elsewhere"]).run.dir == "/elsewhere"


def test_a_users_own_recipe_may_be_named_config_yaml(tmp_path):
    (tmp_path / "config.yaml").write_text("format_version: 1\nrun: {dir: /elsewhere}")
    assert load_config(tmp_path / "config.yaml").run.dir == "/elsewhere"


def test_a_copy_logs_to_a_wandb_run_of_its_own_and_a_moved_run_goes_on_in_its_old_one(original, tmp_path):
    first = wandb_id(original)
    copy = shutil.copytree(original, tmp_path / "copy")
    assert wandb_id(copy) == wandb_id(copy) != first == wandb_id(original)
    assert wandb_id(original.rename(tmp_path / "moved")) == first
