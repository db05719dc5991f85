import pickle

import pytest
from pydantic import ValidationError

from megarl.config import Config, load_config
from megarl.config.comparing import check_resumable
from megarl.config.keys import SECTION_TYPES
from megarl.config.loading import dump_config
from megarl.config.schema.frozen_models import naming_model
from megarl.config.schema.section import Resume, Section, Trait
from megarl.config.schema.tasks import naming_task
from megarl.errors import InputError


def test_extends_merges_sections_and_overrides_win(tmp_path):
    (tmp_path / "base.yaml").write_text("actor: {lr: 1e-5, tp: 2}\nrollout:\n  sglang: {a: 1e-3}\n")
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub" / "r.yaml").write_text("extends: ../base.yaml\nactor: {tp: 4}\nmask:\n")
    config = load_config(tmp_path / "sub" / "r.yaml", ["actor.pp=2", "rollout.sglang.b=true"])
    assert (config.actor.lr, config.actor.tp, config.actor.pp) == (1e-5, 4, 2)
    assert config.rollout.sglang == {"a": 1e-3, "b": True}


def test_a_recipe_saved_on_windows_reads_the_same(tmp_path):
    text = "data:\n  system_prompt: |\n    二\n    lines\nrun:\n  steps: 3\n"
    (tmp_path / "clean.yaml").write_bytes(text.encode())
    (tmp_path / "saved.yaml").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert load_config(tmp_path / "saved.yaml") == load_config(tmp_path / "clean.yaml")


@pytest.mark.parametrize(
    ("override", "value"),
    [
        ("rollout.stop=####", ["####"]),
        ('rollout.stop=["\\n", "a"]', ["\n", "a"]),
        ("data.system_prompt=Answer: ${x} # briefly", "Answer: ${x} # briefly"),
        ("data.answer_key=no", "no"),
        ("cluster.address=none", None),
        ("data.validation=", []),
        ("mask.keep_in_baseline=[env,truncated]", ["env", "truncated"]),
        ("algorithm.dual_clip=null", None),
    ],
)
def test_override_values(override, value):
    section, key = override.partition("=")[0].split(".")
    assert getattr(getattr(load_config(None, [override]), section), key) == value


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("mask.overlong_filterin=true", "did you mean mask.overlong_filtering"),
        ("algorithm.overlong_filtering=true", "did you mean mask.overlong_filtering"),
        ("rolout.top_p=1", "did you mean rollout"),
        ("actor.tp=0", "actor.tp: input should be greater than 0"),
        ("actor.lr=.nan", "actor.lr"),
        ("actor=3", "actor: is a section"),
        ("mask.keep_in_baseline=[prompt]", "mask.keep_in_baseline"),
        ("algorithm.estimator=gdpo", "algorithm.component_weights"),
        ("actor.tp", "key=value"),
    ],
)
def test_bad_overrides_name_the_key(override, message):
    with pytest.raises(InputError, match=message):
        load_config(None, [override])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("run:\n  steps: 1\n  steps: 2\n", "r.yaml:3: steps is set twice"),
        ("run:\n\tsteps: 1\n", "r.yaml:2: "),
        ("extends: r.yaml\n", "extends itself"),
        ("extends: cpu/demmo\n", "did you mean cpu/demo"),
        ("actor.lr: 1\n", "write it as `lr` inside the section `actor`"),
        ("format_version: 2\n", "needs a newer megarl"),
    ],
)
def test_bad_recipes_name_the_place(tmp_path, text, message):
    (tmp_path / "r.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        load_config(tmp_path / "r.yaml")


def test_a_key_without_effect_is_a_warning(caplog):
    load_config(None, ["critic.lr=1", "actor.lr=1"])
    assert caplog.messages == ["critic.lr has no effect: the estimator is not gae"]


def test_the_resolved_config_reads_back_the_same(tmp_path):
    config = load_config(
        "cpu/demo", ["rollout.stop=1e5", "actor.lr_schedule=cosine", "rollout.max_staleness=1"]
    )
    (tmp_path / "config.yaml").write_text(dump_config(config))
    assert load_config(tmp_path / "config.yaml") == config
    assert (config.actor.lr_decay_steps, config.algorithm.importance_cap) == (config.run.steps, 2)


def test_a_resumed_run_may_change_its_layout_but_not_its_model_or_its_order(tmp_path):
    stored = Config().model_dump(mode="json")
    check_resumable(load_config(None, ["actor.tp=2", "run.steps=7", "cluster.timeout=5"]), stored, tmp_path)
    for override in ("run.seed=1", "model.dtype=float32", "data.shuffle=false"):
        with pytest.raises(InputError, match=override.partition("=")[0]):
            check_resumable(load_config(None, [override]), stored, tmp_path)


def test_no_section_of_a_loaded_config_can_be_assigned_to():
    config = load_config(None, ["tasks.a.weight=2"])
    for section in (config, config.tasks["a"], *(getattr(config, name) for name in SECTION_TYPES)):
        key, value = next(iter(section))
        with pytest.raises(ValidationError, match="frozen"):
            setattr(section, key, value)


def test_an_updated_copy_keeps_references_and_inheritance_and_leaves_the_original_alone(monkeypatch):
    monkeypatch.setenv("PROMPT", "Be brief.")
    settings = ["data.system_prompt=${oc.env:PROMPT}", "tasks.a.reward.workers=5", "cluster.env.A=1"]
    config = load_config(None, settings)
    before = dump_config(config)
    changes = {"reward.timeout": 9, "tasks.a.data.shuffle": False, "cluster.env.B": "2"}
    copy = config.updated(changes)
    assert dump_config(config) == before
    expected = load_config(None, [*settings, *(f"{key}={value}" for key, value in changes.items())])
    assert dump_config(copy) == dump_config(expected) and "${oc.env:PROMPT}" in dump_config(copy)
    assert (copy.for_task("a").reward.timeout, copy.for_task("a").reward.workers) == (9, 5)
    with pytest.raises(InputError, match="did you mean steps"):
        config.updated({"run.stepss": 5})


def test_a_key_that_declares_nothing_is_fixed_on_resume_and_shared_by_all_tasks():
    class NewSection(Section):
        new_key: int = 1

    traits = NewSection.traits("new_key")
    assert Resume.among(traits) is Resume.FIXED and Trait.PER_TASK not in traits


@pytest.mark.parametrize(
    ("context", "name", "message", "expected"),
    [
        (naming_task, "a", "data.train: is empty", "tasks.a.data.train: is empty"),
        (naming_task, "a", "/x.jsonl, line 2: no answer", "tasks.a: /x.jsonl, line 2: no answer"),
        (naming_task, "", "data.train: is empty", "data.train: is empty"),
        (naming_model, "teacher", "model.path: /model.path is bad", "algorithm.teacher: /model.path is bad"),
        (naming_model, "teacher", "teacher.tp: is too large", "teacher.tp: is too large"),
    ],
)
def test_an_error_from_a_worker_gets_the_key_of_its_task_or_model(context, name, message, expected):
    with pytest.raises(InputError) as error, context(name):
        raise pickle.loads(pickle.dumps(InputError(message)))
    assert str(error.value) == expected
