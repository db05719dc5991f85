"""`megarl config`, and the summary of what a run learns."""

import json
from pathlib import Path

import pytest

from megarl.cli.config import config as config_command
from megarl.config import load_config
from megarl.controller.learning_summary import describe_learning
from tests.support import scripted_run

RECIPES = Path(__file__).parents[2] / "recipes"


def test_each_value_that_is_not_the_default_names_what_set_it(tmp_path, capsys):
    (tmp_path / "base.yaml").write_text("extends: cpu/demo\nreward: {function: mine:f, kwargs: {a: 1, b: 2}}")
    (mine := tmp_path / "mine.yaml").write_text(
        "extends: base.yaml\nreward: {kwargs: {b: 3}}\nactor: {lr_schedule: linear, minibatches: 1}\n"
        "tasks: {plain: , hot: {validation: {temperature: 2}}}"
    )
    overrides = ["rollout.max_new_tokens=9", "mask={train_on_loops: true}", "reward.kwargs.api_key=hunter22"]
    overrides += ["algorithm.importance=mask", "algorithm.importance_cap=null"]
    config_command(str(mine), overrides, json=True)
    shown = json.loads(text := capsys.readouterr().out)
    expected = {
        "model.path": str(RECIPES / "cpu" / "demo.yaml"),
        "reward.kwargs.a": str(tmp_path / "base.yaml"),
        "reward.kwargs.b": str(mine),
        "tasks.hot.validation.temperature": str(mine),
        "rollout.max_new_tokens": "the override of rollout.max_new_tokens",
        "mask.train_on_loops": "the override of mask",
        "actor.lr_decay_steps": "follows from other settings",
        "algorithm.importance_cap": "follows from other settings",
    }
    assert expected.items() <= shown["origins"].items()
    assert not {"actor.minibatches", "mask.overlong_filtering", "tasks.hot.weight"} & shown["origins"].keys()
    assert shown["config"]["rollout"]["max_new_tokens"] == 9 and "hunter22" not in text

    config_command(str(mine), overrides)
    assert f"\n    b: 3  # {mine}\n" in (text := capsys.readouterr().out) and "\n  minibatches: 1\n" in text


@pytest.mark.parametrize("recipe", ["cpu/agent-and-code", "cpu/distill", "cluster/deepseek-v3-grpo"])
def test_the_printed_recipe_loads_as_the_same_config(recipe, tmp_path, capsys):
    texts = {
        "prompt_suffix": "\n\nEnd with #### and 'é': {x}.\n",
        "system_prompt": "none",
        "answer_key": "1e5",
    }
    overrides = [f"data.{key}={json.dumps(text)}" for key, text in texts.items()]
    config_command(str(recipe), overrides)
    (tmp_path / "printed.yaml").write_text(capsys.readouterr().out)
    assert load_config(tmp_path / "printed.yaml").model_dump() == load_config(recipe, overrides).model_dump()


def test_the_summary_shows_what_a_recipe_inherits():
    config = load_config("cpu/dapo", ['data.prompt_suffix="\\nBox it."', "algorithm.importance=mask"])
    assert describe_learning(config) == [
        'prompts: suffix "\\nBox it."',
        "responses: 8 a prompt, at temperature 1; up to 24 tokens; reward arithmetic; "
        "soft penalty 0.5 over the last 8 tokens",
        "loss: estimator grpo; loss clipped (0.8 to 1.28); token_mean; no KL; "
        "masked importance sampling by token (0 to 2); dynamic sampling",
        "masks: overlong filtering; mask_sample is obeyed; masked samples in the baseline: truncated",
    ]
    assert describe_learning(load_config("cpu/sft"))[1:] == ["loss: objective sft; token_mean"]
    tasks = load_config("cpu/demo", ["tasks={a: {rollout: {max_new_tokens: 7}}, b: {weight: 0}}"])
    assert [line for line in describe_learning(tasks) if line.startswith("responses")] == [
        "responses of a: 8 a prompt, at temperature 1; up to 7 tokens; reward arithmetic"
    ]


def test_a_run_starts_with_the_summary(tmp_path, capsys):
    scripted_run.ScriptedRun(scripted_run.configure(tmp_path, "run.steps=1")).train()
    assert "] masks: no overlong filtering; " in capsys.readouterr().err
