from collections import Counter

import pytest

from megarl.analysis.sweeps.grid import read_sweep
from megarl.config import load_config
from megarl.config.comparing import check_resumable
from megarl.config.loading import dump_config, read_tree
from megarl.controller.sources import resolve_lengths
from megarl.data import PromptCursor, load_prompts
from megarl.errors import InputError


def resolved(*overrides, recipe="cpu/demo"):
    """The demo has 61 prompts, takes 4 a step, and sets run.steps=25."""
    return resolve_lengths([load_config(recipe, overrides)])[0]


@pytest.mark.parametrize(("epochs", "size"), [(1, 4), (3, 4), (2, 61), (2, 200)])
def test_the_run_is_the_shortest_that_visits_each_prompt_so_often(epochs, size):
    config = resolved(f"run.epochs={epochs}", f"rollout.prompts_per_step={size}")
    prompts = load_prompts(config.data.train, config.data)

    def fewest_visits(steps):
        visits = Counter(prompt.index for prompt in PromptCursor(prompts, 0, True).take(steps * size))
        return min(visits[index] for index in range(61))

    assert fewest_visits(config.run.steps - 1) < epochs <= fewest_visits(config.run.steps)


def test_the_later_length_replaces_the_inherited_one(tmp_path, caplog):
    (recipe := tmp_path / "r.yaml").write_text("extends: cpu/demo\nrun: {epochs: 3}")
    assert resolved(recipe=recipe).run.steps == 46
    assert resolved("run.steps=500", recipe=recipe).run.steps == 500
    assert resolved("run.epochs=20", recipe=recipe).run.steps == 305
    assert resolved("run.steps=500", "run.epochs=1").run.steps == 16
    assert not caplog.messages
    assert resolved("run.epochs=1", "run.steps=5").run.steps == 5
    assert caplog.messages == ["run.steps ends the run at step 5, before the 16 of run.epochs"]


def test_a_stored_config_keeps_its_length_before_and_after_the_data_are_read(tmp_path):
    for config in (load_config("cpu/demo", ["run.epochs=20"]), resolved("run.epochs=20")):
        (tmp_path / "config.yaml").write_text(dump_config(config))
        assert resolved(recipe=tmp_path / "config.yaml").run.steps == 305
        assert resolved("run.epochs=40", recipe=tmp_path / "config.yaml").run.steps == 610


def test_more_epochs_resume_a_run_but_cannot_bend_its_decay(tmp_path):
    check_resumable(resolved("run.epochs=2"), resolved("run.epochs=1").model_dump(mode="json"), tmp_path)
    decay = "actor.lr_schedule=cosine"
    stored = resolved("run.epochs=1", decay).model_dump(mode="json")
    with pytest.raises(InputError, match=r"lr_decay_steps: is 31, but .* with 16"):
        check_resumable(resolved("run.epochs=2", decay), stored, tmp_path)
    check_resumable(resolved("run.epochs=2", decay, "actor.lr_decay_steps=16"), stored, tmp_path)


def test_a_rollout_file_is_one_step_an_epoch():
    config = load_config(None, ["rollout.from_file=x", "run.epochs=300"])
    assert resolve_lengths([config])[0].run.steps == 300


def test_a_sweep_over_epochs():
    _, cells = read_sweep(read_tree("cpu/demo", ["sweep.grid={run.epochs: [1, 4]}"]), "runs")
    configs = resolve_lengths(config for (config,) in cells.values())
    assert [config.run.steps for config in configs] == [16, 61]
