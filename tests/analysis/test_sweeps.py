import json
import signal
from pathlib import Path

import pytest
import typer

from megarl.analysis.finding_runs import arms_in
from megarl.analysis.sweeps.grid import read_sweep
from megarl.analysis.sweeps.parallel import max_parallel_runs, runs_that_fit
from megarl.cli.sweep import sweep
from megarl.config.loading import dump_config, read_tree
from megarl.controller.signals import StopSignals
from megarl.errors import InputError, RunError
from megarl.metrics.loggers import MetricsLog

RECIPE = """
run: {steps: 2}
sweep:
  arms:
    plain:
    filtered: {mask: {overlong_filtering: true}, reward.overlong_buffer: 4}
  grid:
    actor.lr: [1e-5, 2e-5]
  seeds: [3, 4, 5]
  final: val/reward/mean
  mean: reward/mean
"""


@pytest.fixture
def recipe(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("grid.yaml").write_text(RECIPE)
    return "grid.yaml"


def arms(recipe, *overrides):
    return read_sweep(read_tree(recipe, overrides), "runs/grid")[1]


def test_every_arm_runs_at_every_point_with_every_seed(recipe):
    configs = [config for seeds in arms(recipe).values() for config in seeds]
    found = {(c.mask.overlong_filtering, c.reward.overlong_buffer, c.actor.lr, c.run.seed) for c in configs}
    assert found == {(on, 4 * on, lr, seed) for on in (0, 1) for lr in (1e-5, 2e-5) for seed in (3, 4, 5)}
    assert len({config.run.dir for config in configs}) == 12


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("sweep.seed=[1]", "sweep.seed: unknown key; did you mean seeds"),
        ("sweep.seeds=[1,1]", "repeats a seed"),
        ("sweep.grid={actor.lrr: [1]}", "plain,actor.lrr=1: actor.lrr: unknown key"),
        ("sweep.grid={run.seed: [1]}", "list seeds under sweep.seeds"),
        ("sweep.arms={a/b: {}, a b: {}}", "would share the folder"),
    ],
)
def test_bad_sweeps_are_refused(recipe, override, message):
    with pytest.raises(InputError, match=message):
        arms(recipe, override)


def test_the_table_shows_finished_runs_and_refuses_those_with_other_settings(recipe, capsys):
    for config, rewards in zip(arms(recipe)["plain,actor.lr=1e-05"], ([0, 1], [1, 3], [9]), strict=True):
        log = MetricsLog(config)
        for step, reward in enumerate(rewards, 1):
            log.write(step, {"reward/mean": reward, "val/reward/mean": reward, "time/step": 1})
        Path(config.run.dir, "config.yaml").write_text(dump_config(config))
    sweep(recipe, train=False, json=True)
    first, *others = json.loads(capsys.readouterr().out)["rows"]
    assert first["seeds"] == [3, 4] and [row["seeds"] for row in others] == [[]] * 3
    assert first["metrics"]["final val/reward/mean"] == {"mean": 2, "std": 2**0.5, "values": [1, 3]}
    assert first["metrics"]["mean reward/mean"]["values"] == [0.5, 2]
    with pytest.raises(InputError, match=r"algorithm\.kl_coef: is 0\.1"):
        sweep(recipe, ["algorithm.kl_coef=0.1"], train=False)


def test_a_misspelt_metric_keeps_its_column_and_gets_a_hint(recipe, capsys, caplog):
    config = arms(recipe)["plain,actor.lr=1e-05"][0]
    MetricsLog(config).write(2, {"reward/mean": 1, "val/reward/mean": 1, "time/step": 1})
    Path(config.run.dir, "config.yaml").write_text(dump_config(config))
    sweep(recipe, ["sweep.final=val/reward/maen"], train=False)
    assert "final val/reward/maen" in capsys.readouterr().out
    assert caplog.messages == [
        "sweep.final: the sweep has no metric val/reward/maen; did you mean val/reward/mean?"
    ]


@pytest.mark.parametrize(
    ("needs", "nodes", "free", "runs"),
    [
        ([[8, 8]], [8] * 5, 40, 2),
        ([[2], [3]], [8, 8], 16, 4),
        ([[2]], [8], 5, 2),
        ([[2, 2]], [8, 2], 10, 1),
        ([[8]], [8], 0, 1),
        ([[0]], [0, 0], 0, 1),
    ],
)
def test_how_many_runs_a_cluster_holds(needs, nodes, free, runs):
    assert runs_that_fit(needs, nodes, free) == runs


def test_runs_never_share_engines_or_gpus(recipe):
    def allowed(requested, *overrides):
        return max_parallel_runs(arms(recipe, *overrides)["plain,actor.lr=1e-05"], requested)

    assert (allowed(None), allowed(2, "cluster.gpus_per_node=0")) == (1, 2)
    for override, message in (
        ("rollout.urls=http://127.0.0.1:1", "weights"),
        ("cluster.gpus_per_node=2", "same GPUs"),
    ):
        with pytest.raises(InputError, match=f"sweep.parallel: .*{message}"):
            allowed(2, override)


@pytest.mark.parametrize("ending", ["stops early", "was in its last step", "fails"])
def test_sigterm_ends_a_sweep_with_143_however_its_run_ends(recipe, monkeypatch, ending):
    started = []

    def scripted_run(config):
        started.append(config)
        with StopSignals().handled():
            signal.raise_signal(signal.SIGTERM)
        if ending == "fails":
            raise RunError("a worker was lost")
        return config.run.steps - (ending == "stops early")

    monkeypatch.setattr("megarl.controller.runs.check", lambda config: None)
    monkeypatch.setattr("megarl.controller.runs.train", scripted_run)
    with pytest.raises(typer.Exit) as stop:
        sweep(str(recipe))
    assert stop.value.exit_code == 143 and len(started) == 1


def test_a_sweep_records_its_arms_in_the_order_of_its_recipe(recipe, monkeypatch):
    def scripted_run(config):
        Path(config.run.dir, "logs").mkdir(parents=True)
        return config.run.steps

    monkeypatch.setattr("megarl.controller.runs.check", lambda config: None)
    monkeypatch.setattr("megarl.controller.runs.train", scripted_run)
    sweep(recipe)
    names = [arm.name for arm in arms_in(Path("runs/grid"))]
    assert names == list(arms(recipe)) != sorted(names)
