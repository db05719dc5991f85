"""`tasks`: their config, their mix, their prompts, and what is counted by task."""

import json
import math
import random
from pathlib import Path

import pytest

from megarl.algorithms import loss_weights
from megarl.analysis.replay import replay_rollouts
from megarl.analysis.sweeps.grid import read_sweep
from megarl.batch.rollout_files import write_rollouts
from megarl.config import Config, load_config
from megarl.config.comparing import check_resumable
from megarl.config.loading import dump_config, read_tree
from megarl.config.secrets import without_secrets
from megarl.controller.display import Display
from megarl.controller.grading_failures import GradingCheck
from megarl.controller.inputs import read_inputs
from megarl.controller.sources import resolve_lengths
from megarl.controller.sources.live import LiveSource
from megarl.data import Position, TaskMix
from megarl.errors import InputError, RunError
from megarl.metrics.batch_metrics import batch_metrics, dynamic_sampling_metrics
from megarl.metrics.diagnoses import TrainingMonitor
from megarl.metrics.validation_metrics import validation_metrics
from megarl.planning.trainer_memory import longest_row
from megarl.runs.checkpoints import Progress
from megarl.runs.resuming import find_start
from tests.algorithms.test_advantages import everything_on, make, random_batch, run

RELEASE = Path(__file__).parents[1] / "releases" / "0.1.0"
RECIPE = """
data: {prompt_suffix: " Go.", validation: "arithmetic:validation"}
reward: {function: arithmetic}
rollout: {max_new_tokens: 8, prompts_per_step: 6, stop: END}
tasks:
  sums:
    weight: 2
    data: {train: "arithmetic:train"}
  products:
    data: {train: "products:train", validation: "products:validation", prompt_suffix: ""}
    reward: {function: math}
    rollout: {max_new_tokens: 32, stop: []}
"""


@pytest.fixture
def load(tmp_path):
    def load(*overrides, text=RECIPE):
        (tmp_path / "r.yaml").write_text(text)
        return load_config(tmp_path / "r.yaml", overrides)

    return load


def test_a_tasks_keys_override_the_top_level_even_when_they_equal_the_defaults(load, caplog):
    config = load("reward.timeout=5")
    seen = {
        name: (own.data.prompt_suffix, own.reward.function, own.reward.timeout, own.rollout.stop, own.tasks)
        for name, own in config.task_configs.items()
    }
    assert seen == {"products": ("", "math", 5, [], {}), "sums": (" Go.", "arithmetic", 5, ["END"], {})}
    assert config.task_weights == {"products": 1, "sums": 2} and caplog.messages == []
    assert longest_row(config) == 32
    assert Config().task_configs == {"": Config()}


@pytest.mark.parametrize(
    ("override", "value"),
    [
        ("rollout.stop=####", ["####"]),
        ("rollout.max_turns=3", 3),
        ("rollout.max_new_tokens=null", 8),
        ("reward.function=none", None),
        ("reward.kwargs.limit=1e-3", {"limit": 1e-3}),
        ("data.answer_key=007", "007"),
        ("data.system_prompt=Answer: 4", "Answer: 4"),
        ("data.chat_template_args={a:false}", {"a": False}),
    ],
)
def test_overrides_reach_into_a_task(load, override, value):
    section, key = override.partition("=")[0].split(".")[:2]
    own = load(f"tasks.products.{override}").for_task("products")
    assert getattr(getattr(own, section), key) == value


def test_tasks_are_added_removed_and_extended(load, tmp_path):
    config = load("tasks.sums=null", "tasks.new={weight: 0.5, data: {answer_key: 1.10}}")
    assert config.task_weights == {"new": 0.5, "products": 1}
    assert config.for_task("new").data.answer_key == "1.10"
    (tmp_path / "child.yaml").write_text("extends: r.yaml\ntasks: {products: {rollout: {stop: x}}}")
    rollout = load_config(tmp_path / "child.yaml").for_task("products").rollout
    assert (rollout.max_new_tokens, rollout.stop) == (32, ["x"])


def test_a_blank_task_inherits_everything_unless_it_removes_a_parents(load, tmp_path):
    assert load(text=f"{RECIPE}  plain:\n").task_weights == {"plain": 1, "products": 1, "sums": 2}
    (tmp_path / "child.yaml").write_text("extends: r.yaml\ntasks: {sums: null}")
    (tmp_path / "grandchild.yaml").write_text("extends: child.yaml")
    assert list(load_config(tmp_path / "grandchild.yaml").tasks) == ["products", "plain"]


def test_a_typo_in_a_tasks_name_is_refused(load):
    for slip in ("tasks.product.weight=3", "tasks.product=null", "tasks.product.data.shuffle=false"):
        with pytest.raises(InputError, match="is none of the recipe's tasks; did you mean products"):
            load(slip)
    assert len(load("tasks.products2.data.train=more.jsonl", "tasks.code.weight=1").tasks) == 4


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("tasks.sums.wieght=1", r"tasks.sums.wieght: unknown key; did you mean weight\?"),
        (
            "tasks.sums.rollout.max_new_token=1",
            r"max_new_token: unknown key; did you mean rollout.max_new_tokens",
        ),
        ("tasks.sums.max_new_tokens=1", "did you mean tasks.sums.rollout.max_new_tokens"),
        ("tasks.sums.data.function=f", "did you mean tasks.sums.reward.function"),
        ("tasks.sums.actor.lr=1", "tasks.sums.actor.lr: unknown key; all tasks share `actor`"),
        ("tasks.sums={data.train: x}", "write it as `train` inside the task's section `data`"),
        ("tasks.sums.rollout.temperature=1", "tasks.sums.rollout.temperature: all tasks share it"),
        ("tasks.sums.rollout.max_new_tokens=0", "tasks.sums.rollout.max_new_tokens: input should be greater"),
        ("tasks.sums.reward.overlong_buffer=9", "tasks.sums.reward.overlong_buffer: must not exceed"),
        ("tasks.sums.weight=-1", "tasks.sums.weight: input should be greater"),
        ("tasks.sums.weight=yes", "tasks.sums.weight: takes a number"),
        ("tasks.sums=3", "tasks.sums: is a section"),
        ("tasks=[a, b]", "tasks: input should be a valid dict"),
        ("tasks={a: {weight: 0}}", "at least one needs a weight"),
        ("tasks={a/b: {}}", "may hold only letters"),
        ("task.sums.weight=1", r"did you mean tasks\?"),
    ],
)
def test_mistakes_name_the_nested_key(load, override, message):
    with pytest.raises(InputError, match=message):
        load(override)


def test_typos_and_unused_keys_are_found_within_tasks(load, caplog):
    with pytest.raises(InputError, match="for a comment"):
        load(text="tasks:\n  a:\n    data:\n      prompt_suffix: End with #### 4\n")
    with pytest.raises(InputError, match="a backslash and an n"):
        load(r"tasks.sums.data.prompt_suffix=\n")
    load("tasks.sums.rollout.max_turns=2", "tasks.sums.rollout.stop=x")
    assert [message.split()[0] for message in caplog.messages] == [
        "rollout.stop",
        "tasks.sums.rollout.max_turns",
    ]
    caplog.clear()
    load(
        "data.validation=null",
        "validation.every=2",
        "rollout.max_turns=2",
        "tasks.sums.rollout.environment=a:B",
    )
    assert caplog.messages == []


def test_the_stored_config_reads_back_the_same_and_holds_no_secret(load, tmp_path):
    config = load("tasks.sums.reward.kwargs={api_key: hush, a: 1}", "rollout.environment_args.b=2")
    (tmp_path / "config.yaml").write_text(stored := dump_config(config))
    assert "hush" not in stored and config.for_task("sums").reward.kwargs["api_key"] == "hush"
    again = load_config(tmp_path / "config.yaml", ["tasks.sums.reward.kwargs.api_key=hush"])
    assert again.task_configs == config.task_configs
    assert again.for_task("sums").rollout.environment_args == {"b": 2}


def test_resuming_checks_each_tasks_settings(load, tmp_path):
    judge = ["tasks.products.reward={function: judge, kwargs: {base_url: a, model: m}}"]
    stored = load(*judge).model_dump(mode="json")
    for harmless in (
        "sums.reward.timeout=9",
        "sums.rollout.max_new_tokens=8",
        "products.reward.kwargs.base_url=b",
    ):
        assert check_resumable(load(*judge, f"tasks.{harmless}"), stored, tmp_path) == []
    changed = load(*judge, "tasks.sums.weight=1", "tasks.products.rollout.max_new_tokens=null")
    assert set(map(str, check_resumable(changed, stored, tmp_path))) == {
        "tasks.sums.weight: 2.0 -> 1.0",
        "tasks.products.rollout.max_new_tokens: 32 -> 8",
    }
    for override, message in {
        "tasks.products.data.shuffle=false": "tasks.products.data.shuffle",
        "tasks.sums=null": r"tasks: is \['products'\]",
    }.items():
        with pytest.raises(InputError, match=message):
            check_resumable(load(*judge, override), stored, tmp_path)


def test_a_sweep_varies_keys_of_a_task(tmp_path):
    sweep = "sweep:\n  arms: {long: {tasks: {products: {rollout: {max_new_tokens: 64}}}}}\n"
    (tmp_path / "r.yaml").write_text(f"{RECIPE}{sweep}  grid: {{tasks.sums.weight: [0, 3]}}")
    cells = read_sweep(read_tree(tmp_path / "r.yaml", ["run.epochs=1"]), "runs")[1]
    without, mixed = (configs[0] for configs in cells.values())
    assert (without.task_weights, mixed.task_weights) == ({"products": 1}, {"products": 1, "sums": 3})
    own = mixed.for_task("products")
    assert (own.rollout.max_new_tokens, own.reward.function) == (64, "math")
    without, mixed = resolve_lengths([without, mixed])
    assert (without.run.steps, mixed.run.steps) == (7680 / 6, math.ceil((7680 + 61) / 6))


@pytest.mark.parametrize("seed", range(60))
def test_shares_hold_to_within_one_prompt_in_each_step_and_over_the_steps(seed):
    rng = random.Random(seed)
    weights = {
        str(task): rng.choice([0.01, 0.1, 1, 1, 2, 7, rng.random()]) for task in range(rng.randint(1, 6))
    }
    size = rng.choice([1, 2, 3, 8, 32])
    mix, totals = TaskMix(weights, size), dict.fromkeys(weights, 0)
    for step in range(1, 200):
        assert sum(mix.prompts(task, step) for task in weights) == size
        for task, weight in weights.items():
            share = size * weight / sum(weights.values())
            totals[task] += mix.prompts(task, step)
            assert abs(mix.prompts(task, step) - share) < 1 and abs(totals[task] - step * share) < 1 + 1e-9
    assert [TaskMix(weights, size).prompts(task, 77) for task in weights] == [
        mix.prompts(task, 77) for task in weights
    ]


def test_each_task_reads_its_own_files_and_a_mistake_names_it(load, tmp_path):
    model = f"model.path={RELEASE / 'dense'}"
    inputs = read_inputs(load(model, "validation.max_prompts=2"))
    assert {task: len(prompts) for task, prompts in inputs.data.train.items()} == {
        "products": 7680,
        "sums": 61,
    }
    assert [prompt.task for prompt in inputs.data.validation] == ["products", "products", "sums", "sums"]
    endings = {
        own[0].task: own[0].messages[-1]["content"].endswith("Go.") for own in inputs.data.train.values()
    }
    assert endings == {"products": False, "sums": True}
    assert list(
        read_inputs(load(model, "tasks.products.weight=0", "tasks.products.data.train=")).data.train
    ) == ["sums"]
    for override, message in {
        "tasks.sums.data.train=null": "tasks.sums.data.train: is required",
        "tasks.sums.data.train=nowhere.jsonl": r"tasks\.sums.*nowhere\.jsonl",
        "tasks.sums.reward.function=nowhere.py:f": "tasks.sums.reward.function: cannot import",
    }.items():
        with pytest.raises(InputError, match=message):
            read_inputs(load(model, override))


def test_the_plan_lists_each_task(load):
    config = load("run.epochs=1", "tasks.products.data.train=arithmetic:validation")
    assert LiveSource.describe_data(config)[1] == [
        "tasks.products: 2 of each step's 6 prompts",
        "tasks.products.data.train: 20 prompts",
        "tasks.sums: 4 of each step's 6 prompts",
        "tasks.sums.data.train: 61 prompts",
        "run.epochs=1: the run ends at step 14",
        "tasks.products.data.validation: 64 prompts",
        "tasks.sums.data.validation: 20 prompts",
    ]


def test_a_checkpoint_keeps_each_tasks_position_and_names_the_one_whose_data_changed(load, tmp_path):
    config, hashes = load(), {"products": "p", "sums": "s"}
    progress = Progress(3, 2, {"products": Position(6), "sums": Position(14, (11, 12))})
    state = {"progress": progress.to_json(), "data": hashes, "config": config.model_dump(mode="json")}
    (checkpoint := tmp_path / "checkpoints" / "step_000003").mkdir(parents=True)
    (checkpoint / "state.json").write_text(json.dumps(state | {"format_version": 3}))
    assert find_start(config, tmp_path, hashes).progress == progress
    with pytest.raises(InputError, match=r"tasks\.sums\.data\.train: the data differ"):
        find_start(config, tmp_path, hashes | {"sums": "other"})


def save(run, config, start, positions):
    state = {"progress": Progress(3, 2, positions).to_json(), "data": start.data, "format_version": 3}
    (checkpoint := run / "checkpoints" / "step_000003").mkdir(parents=True, exist_ok=True)
    (checkpoint / "state.json").write_text(json.dumps(state | {"config": config.model_dump(mode="json")}))


def test_a_task_keeps_its_place_and_its_hash_while_its_weight_is_0(load, tmp_path):
    only_sums, both = load("tasks.products.weight=0"), load()
    save(tmp_path, only_sums, find_start(only_sums, tmp_path, {"sums": "s"}), {"sums": Position(9)})
    start = find_start(both, tmp_path, {"products": "p", "sums": "s"})
    assert start.progress.positions == {"sums": Position(9)}
    assert start.describe()[-1] == "from step 4, tasks.products.data.train: is read from its beginning"

    save(tmp_path, both, start, positions := {"products": Position(4), "sums": Position(12)})
    start = find_start(only_sums, tmp_path, {"sums": "s"})
    save(tmp_path, only_sums, start, start.progress.positions)
    assert find_start(both, tmp_path, {"products": "p", "sums": "s"}).progress.positions == positions
    with pytest.raises(InputError, match=r"tasks\.products\.data\.train: the data differ"):
        find_start(both, tmp_path, {"products": "other", "sums": "s"})
    with pytest.raises(InputError, match=r"run\.epochs is counted in the prompts of the tasks that train"):
        find_start(load("run.epochs=9"), tmp_path, {"products": "p", "sums": "s"})


@pytest.mark.parametrize(
    ("changes", "hashes", "continued"),
    [
        ([], {"products": "p", "sums": "s"}, ["products", "sums"]),
        ([], {"products": "harder", "sums": "s"}, ["sums"]),
        (["tasks.sums.data.shuffle=false"], {"products": "p", "sums": "s"}, ["products"]),
        (
            ["tasks.sums=null", "tasks.code={data: {train: c.jsonl}}"],
            {"code": "c", "products": "p"},
            ["products"],
        ),
        (["tasks=null"], "one file", []),
    ],
)
def test_a_fork_starts_each_changed_task_at_its_beginning(load, tmp_path, changes, hashes, continued):
    source, positions = tmp_path / "source", {"products": Position(4), "sums": Position(12)}
    save(source, load(), find_start(load(), source, {"products": "p", "sums": "s"}), positions)
    changes = [*changes, f"run.start_from={source}"]
    start = find_start(load(*changes), tmp_path / "fork", hashes)
    assert start.progress == Progress(3, 2, {task: positions[task] for task in continued})
    assert start.data == hashes
    if len(continued) < 2:
        with pytest.raises(InputError, match="a fork onto other data must set"):
            find_start(load(*changes, "run.epochs=9"), tmp_path / "fork", hashes)


@pytest.mark.parametrize("folder", ["source", "fork"])
def test_a_task_that_reads_a_setting_from_the_environment_keeps_its_place(
    load, tmp_path, monkeypatch, folder
):
    monkeypatch.setenv("SYSTEM", "Be brief.")
    source, setting = tmp_path / "source", "tasks.sums.data.system_prompt=${oc.env:SYSTEM}"
    hashes, positions = {"products": "p", "sums": "s"}, {"products": Position(4), "sums": Position(12)}
    save(source, without_secrets(load(setting)), find_start(load(setting), source, hashes), positions)
    config = load(setting, f"run.start_from={source}") if folder == "fork" else load(setting)
    assert find_start(config, tmp_path / folder, hashes).progress.positions == positions


def test_a_released_checkpoints_position_is_that_of_the_unnamed_task():
    stored = json.loads((RELEASE / "live/checkpoints/step_000002/state.json").read_text())["progress"]
    progress = Progress.from_json(stored)
    assert progress.positions == {"": Position(stored["prompts"])} and stored["prompts"] > 0
    assert progress.to_json() == stored | {"pending": ()}


def test_the_soft_penalty_and_the_constant_length_are_each_tasks_own(load):
    settings = [
        "algorithm={estimator: dr_grpo, loss_aggregation: constant_length}",
        "reward.overlong_buffer=4",
    ]
    config = load(*settings, "tasks.products.reward={overlong_buffer: 32, overlong_penalty: 8}")
    tasks, responses = ["sums", "sums", "products", "products"], [[2] * 6, [2] * 2] * 2
    batch = run(make([0] * 4, group=[0, 0, 1, 1], task=tasks, response_ids=responses), config)
    # The penalties are 0.5 and 0 under a cap of 8, and 1.5 and 0.5 under one of 32.
    assert batch.advantage.tolist() == [-0.25, 0.25, -0.5, 0.5]
    assert loss_weights(batch, config).tolist() == [1 / 80] * 4


@pytest.mark.parametrize("estimator", ["grpo", "gae"])
def test_a_tasks_metrics_are_the_usual_ones_of_its_rows(estimator):
    config = everything_on(estimator)
    plain = run(random_batch(0), config)
    plain = plain.replace(
        reward=plain.reward.abs(),  # else a failed grading would count as the lowest reward of its task
        components={"acc": plain.reward.abs()},
        data_source=["xy"[group > 5] for group in plain.group],
    )
    batch = plain.replace(task=["ab"[group % 2] for group in plain.group.tolist()])
    for measure in (
        lambda rows: batch_metrics(rows, config),
        validation_metrics,
        lambda rows: dynamic_sampling_metrics(rows, [5, 8]),
    ):
        expected = measure(plain)
        for remainder, task in enumerate("ab"):
            own = measure(plain.select(plain.group % 2 == remainder))
            expected |= {f"task/{task}/{name}": value for name, value in own.items()}
        assert measure(batch) == pytest.approx(expected)


def test_a_task_with_its_own_limit_on_failures_is_counted_alone(load):
    batch = make(
        [math.nan, 1, 1], group=[0, 1, 1], task=["products", "sums", "sums"], error=["broke", "", ""]
    )
    GradingCheck(load()).check(batch)
    with pytest.raises(RunError, match=r"tasks\.products\.reward\.max_error.* 1 of 1 .* products: broke"):
        GradingCheck(load("tasks.products.reward.max_error_fraction=0.9")).check(batch)


def test_a_wasted_task_draws_a_warning_and_each_task_has_a_line_of_validation(load, capsys):
    config = load()
    batch = make([0, 0, 1], group=[0, 1, 1], task=["products", "sums", "sums"], mask_sample=[1, 0, 0])
    [warning] = TrainingMonitor(config).observe(batch_metrics(run(batch, config), config))
    assert warning.startswith("in the task products, 100% of the")
    Display().validation(0, validation_metrics(batch))
    assert "validation at step 0, sums: reward 0.500" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("override", "lengths"),
    [
        ("mask.overlong_filtering=true", [8, 20]),
        ("rollout.max_new_tokens=4", [4, 20]),
        ("tasks.products.rollout.max_new_tokens=10", [8, 10]),
    ],
)
def test_replay_cuts_the_task_whose_cap_is_lowered(load, tmp_path, override, lengths):
    (tmp_path / "config.yaml").write_text(dump_config(load()))
    batch = make([1, 1], group=[0, 1], task=["sums", "products"], response_ids=[[2] * 8, [2] * 20])
    write_rollouts(tmp_path / "rollouts" / "step_000001.parquet", batch, 1)
    result = replay_rollouts(tmp_path, [override])
    assert [result.metrics[f"task/{task}/rollout/response_length"] for task in batch.task] == lengths
    assert result.comparison["changed"] == [override.partition("=")[0]]
