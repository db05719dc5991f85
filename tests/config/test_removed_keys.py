"""A key that an earlier release had, and that is gone: `rollout.isolate`."""

import json
import shutil
from pathlib import Path

import pytest

from megarl.config import load_config
from megarl.errors import InputError
from megarl.runs.history import read_history
from megarl.runs.resuming import find_start

RELEASED_RUN = Path(__file__).parents[1] / "releases" / "58f637b" / "live"


@pytest.mark.parametrize("value", ["true", "false"])
def test_a_stored_run_that_names_a_removed_key_opens_and_resumes_unchanged(tmp_path, caplog, value):
    run = shutil.copytree(RELEASED_RUN, tmp_path / "run")
    state = run / "checkpoints" / "step_000002" / "state.json"
    for file, name in ((run / "config.yaml", "isolate"), (state, '"isolate"')):
        assert f"{name}: true" in file.read_text()
        file.write_text(file.read_text().replace(f"{name}: true", f"{name}: {value}"))

    config = load_config(run / "config.yaml")
    assert ("rollout.isolate: was removed" in caplog.text) == (value == "false")
    start = find_start(config, run, json.loads(state.read_text())["data"])
    assert start.checkpoint == state.parent and not start.changes
    assert read_history(run).latest.rollout == config.rollout


@pytest.mark.parametrize("prefix", ["", "tasks.a."])
def test_a_removed_key_may_be_set_only_to_what_megarl_still_does(tmp_path, prefix):
    others = [f"{prefix}rollout.stop=x"]
    assert load_config(None, [*others, f"{prefix}rollout.isolate=true"]) == load_config(None, others)

    section = {"rollout": {"isolate": False}}
    (recipe := tmp_path / "recipe.yaml").write_text(
        json.dumps({"tasks": {"a": section}} if prefix else section)
    )
    override = [f"{prefix}rollout.isolate=false"]
    for arguments in ((recipe, []), (None, override), (RELEASED_RUN / "config.yaml", override)):
        with pytest.raises(InputError, match=rf"^{prefix}rollout\.isolate: was removed.*Delete the key"):
            load_config(*arguments)
