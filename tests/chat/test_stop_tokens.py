"""A base model, whose template closes turns with a token that its folder does not list as an EOS."""

import json
import shutil
from types import SimpleNamespace

import pytest
from transformers import GenerationConfig

from megarl.chat.stop_tokens import read_stop_tokens
from megarl.chat.tokenizer import ChatTokenizer
from megarl.config import load_config
from megarl.config.schema.data import DataConfig
from megarl.controller.inputs import read_inputs
from megarl.controller.runs import export
from megarl.data import Prompt
from megarl.engines.generation_client import SamplingParams
from megarl.errors import InputError
from megarl.rollout.schedule.dispatcher import RolloutJob
from megarl.workers import rollout_worker
from tests.controller.test_inputs import settings, write_model
from tests.runs.test_export import stored_run
from tests.support.model_files import edit_json
from tests.support.published_templates import TEMPLATES
from tests.support.scripted_model import ScriptedEngine
from tests.support.tiny_models import EOS, WORDS

END_OF_TURN = WORDS.index("<s>")
BASE_TEMPLATE = "{% for message in messages %}{{ message.content }} <s> {% endfor %}"


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("qwen2_5_base", {}, {"<|im_end|>"}),
        ("qwen2_5_base", {"chat_template": False}, set()),
        ("gptoss", {}, {"<|return|>", "<|call|>"}),
        ("llama3_1", {"chat_template_args": {"builtin_tools": ["search"]}}, {"<|eot_id|>", "<|eom_id|>"}),
        ("glm4moe", {}, set()),  # it closes no turn
        ("qwen3", {"chat_template_args": {"chat_template": "{{ messages[-1].content }}</think>"}}, set()),
    ],
)
def test_the_templates_own_stop_tokens(tmp_path, name, options, expected):
    chat = ChatTokenizer(TEMPLATES[name].save_tokenizer(tmp_path, ["<|endoftext|>"]), DataConfig(**options))
    stops = read_stop_tokens(tmp_path, chat)
    assert {chat.decode([token], special=True) for token in stops.of_template} == expected
    assert stops.listed == {chat.eos}


@pytest.mark.parametrize(("name", "adapter"), [("moe", False), ("lora", True)])
@pytest.mark.parametrize("has_generation_config", [True, False])
def test_an_export_stops_where_turns_ended_in_training(tmp_path, name, adapter, has_generation_config):
    run, _ = stored_run(name, tmp_path)
    files = run / "checkpoints" / "step_000002" / "huggingface"
    export(run, tmp_path / "same", adapter=adapter)
    published = (files / "generation_config.json").read_text()
    assert (tmp_path / "same" / "generation_config.json").read_text() == published

    (files / "chat_template.jinja").write_text(BASE_TEMPLATE)
    if not has_generation_config:
        (files / "generation_config.json").unlink()
    export(run, tmp_path / "out", adapter=adapter)
    generation = GenerationConfig.from_pretrained(tmp_path / "out")
    assert generation.eos_token_id == [EOS, END_OF_TURN]
    assert generation.bos_token_id == json.loads(published)["bos_token_id"]


def test_the_engine_is_told_of_the_token_for_the_tasks_that_use_the_template(tmp_path, monkeypatch):
    """With a scripted engine. tests/e2e/test_live_runs.py shows that SGLang stops at such a token."""
    asked = []

    def for_group(sampling, samples):
        asked.append(sampling.stop_token_ids)
        return ScriptedEngine("a")

    client = SimpleNamespace(for_group=for_group)
    monkeypatch.setattr(rollout_worker, "EngineClient", lambda *_, **__: client)
    monkeypatch.setattr(rollout_worker, "store_batch", lambda batch: batch)
    folder = TEMPLATES["qwen2_5_base"].save_tokenizer(tmp_path, ["<|endoftext|>"])
    config = load_config(None, ["tasks={chat: {weight: 1}, raw: {data: {chat_template: false}}}"])
    worker = rollout_worker.RolloutWorker(config, folder, "", "")
    worker.limit_prompts({"chat": 999, "raw": 999}, 9999, {})
    for task in ("chat", "raw"):
        prompt = Prompt([{"role": "user", "content": "?"}], task=task)
        worker.submit({0: RolloutJob(0, prompt, 1, SamplingParams(1.0, 1.0, []))})
        assert worker.collect(60).groups
    in_chat, in_raw = map(set, asked)
    assert (
        in_chat - in_raw == set(ChatTokenizer(folder, DataConfig()).encode("<|im_end|>")) and in_raw < in_chat
    )


def test_a_student_must_stop_where_its_teacher_does(tmp_path):
    (tmp_path / "student").mkdir()
    student = write_model(tmp_path / "student", [])
    teacher = shutil.copytree(student, tmp_path / "teacher")
    edit_json(teacher / "config.json", eos_token_id=[END_OF_TURN, EOS])

    def read(*more):
        distill = ["algorithm.objective=distill", f"algorithm.teacher={teacher}"]
        read_inputs(load_config(None, [*settings(student), *distill, *more]))

    with pytest.raises(
        InputError, match=r"teacher: it stops at '<s>' \(id 1\) and the model does not"
    ) as error:
        read()
    read(str(error.value).rpartition("; set ")[2])

    (student / "chat_template.jinja").write_text(BASE_TEMPLATE)
    read()
    with pytest.raises(InputError, match="it stops at '<s>'"):
        read("data.chat_template=false")
