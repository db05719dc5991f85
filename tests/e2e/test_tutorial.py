"""Follows docs/tutorial.md: saves the files that the page shows, and runs its commands.

The install commands are left out, and the training is cut to two steps of fewer samples, which is too short
to show learning. The test downloads the tutorial's model, and is skipped where that cannot be had.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.support.pretrained import skip_unless_downloadable
from tests.support.workers import ROOT, read_metrics

PAGE = (ROOT / "docs" / "tutorial.md").read_text(encoding="utf-8")
FILES = dict(re.findall(r"as\s`([^`]+)`:\n\n```\w+\n(.*?)```", PAGE, re.DOTALL))

SMALLER = "rollout.prompts_per_step=2 validation.max_prompts=2 checkpoint.keep_last=1"
# What is appended to a command of the page. The later of two overrides wins.
SHORTENED = {
    "megarl train capitals.yaml": f"{SMALLER} run.steps=1",
    "megarl train capitals.yaml run.steps=12": f"{SMALLER} run.steps=2",
}


def commands_with_output():
    """Each command of the page's console blocks, with the lines that the page shows under it."""
    for block in re.findall(r"```console\n(.*?)```", PAGE, re.DOTALL):
        for entry in re.split(r"^\$ ", block, flags=re.MULTILINE)[1:]:
            command, *shown = entry.splitlines()
            yield command, [line for line in shown if line != "..."]


@pytest.mark.parametrize("name", ["train.csv", "val.csv", "reward.py", "capitals.yaml"])
def test_the_ready_copies_equal_the_pages_files(name):
    copy = (ROOT / "recipes" / "examples" / name).read_text(encoding="utf-8")
    without_heading = re.sub(r"\A#.*\n", "", copy)
    assert without_heading.replace("recipes/examples/", "") == FILES[name]


@pytest.mark.workers
@pytest.mark.long
@pytest.mark.xdist_group("pretrained")  # two such runs at once may not fit into memory
def test_the_tutorials_commands_train_resume_and_export_a_model(tmp_path):
    skip_unless_downloadable(yaml.safe_load(FILES["capitals.yaml"])["model"]["path"])
    for name, text in FILES.items():
        (tmp_path / name).write_text(text, encoding="utf-8")
    activated = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}

    results = {}
    for command, shown in commands_with_output():
        result = subprocess.run(
            f"{command} {SHORTENED.get(command, '')}",
            shell=True,
            cwd=tmp_path,
            env=activated,
            capture_output=True,
            text=True,
            timeout=600,
        )
        assert result.returncode == 0, f"{command}\n{result.stdout}{result.stderr}"
        results[command] = result
        if command.startswith(("megarl data", "megarl plan")):  # the others' output depends on the samples
            assert set(shown) <= set(result.stdout.splitlines()), result.stdout

    before, first, resumed = read_metrics(tmp_path / "runs" / "capitals")
    assert "val/reward/accuracy" in before and "val/reward/accuracy" in resumed
    assert first["mask/num_samples"] == resumed["mask/num_samples"] == 16
    assert first["rollout/num_failed_gradings"] == resumed["rollout/num_failed_gradings"] == 0
    assert "after step 1" in results["megarl train capitals.yaml run.steps=12"].stderr
    assert "of 16 samples train" in results["megarl replay runs/capitals"].stdout
    assert (tmp_path / "report.html").exists()
    assert "step_000002" in results["megarl export runs/capitals capitals-model"].stdout
    assert results["python ask.py"].stdout.strip()
