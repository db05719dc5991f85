"""Rewards in verl's and slime's forms, and what they are told, through episodes with a scripted engine."""

import asyncio
import json

import pytest
from tokenizers import Tokenizer

from megarl.config import Config
from megarl.data.prompt import Prompt
from megarl.engines.completion import Completion
from megarl.errors import InputError
from megarl.rollout.groups import GroupSampler
from megarl.rollout.plugin_checks import check_plugins
from tests.rollout.test_groups import TEMPLATE, numbers, save_tokenizer

QUESTION = [{"role": "user", "content": "q"}]
REWARDS = """
from megarl.envs import Step

def verl(data_source, solution_str, ground_truth, extra_info, bonus, table=None):
    return {"score": bonus + table["a"], "pred": solution_str}

def typed(solution_str, ground_truth):
    return int(solution_str) == ground_truth

def seen(solution_str, messages):
    return {"score": "[TOOL_CALLS]" in solution_str, "text": solution_str, "messages": messages}

def forwards(**arguments):
    return four(**arguments)

def four(data_source, solution_str, ground_truth, extra_info):
    return 4

def positional(a, b, c, d, messages, bonus):
    return len(messages) + bonus

class Twice:
    async def reset(self, prompt):
        return prompt.messages

    async def step(self, turn):
        return Step("again", components={"heard": turn.text})
"""
SLIME = """
from slime.utils.types import Sample

async def rm(args, sample: Sample, **kwargs):
    if not isinstance(sample, Sample):
        raise TypeError("not a sample")
    sample.remove_sample = sample.status == Sample.Status.TRUNCATED
    return {
        "total": args.scale * (sample.response == sample.label),
        "prompt": sample.prompt,
        "level": sample.metadata["level"],
        "prompt_tokens": len(sample.tokens) - sample.response_length,
    }

def plain(args, sample):
    return args.rm_url
"""


class Run:
    """Grades scripted turns. One that does not end in EOS is truncated."""

    def __init__(self, folder):
        self.folder = folder
        (folder / "rewards.py").write_text(REWARDS)
        (folder / "for_slime.py").write_text(SLIME)
        self.use(TEMPLATE, ["[TOOL_CALLS]"])

    def use(self, template, special):
        save_tokenizer(self.folder, template)
        self.tokenizer = Tokenizer.from_file(str(self.folder / "tokenizer.json"))
        self.tokenizer.add_special_tokens(special)
        self.tokenizer.save(str(self.folder / "tokenizer.json"))

    def config(self, function, rollout=None, **reward):
        function = f"{self.folder}/{function}" if ":" in function else function
        reward = {"function": function, "workers": 1} | reward
        return Config(model={"path": str(self.folder)}, reward=reward, rollout=rollout or {})

    def __call__(self, function, *turns, prompt=None, samples=None, **settings):
        config, script = self.config(function, **settings), list(turns)

        async def generate(input_ids, room, stop=(), images=()):
            text = script.pop(0)
            ids = self.tokenizer.encode(text, add_special_tokens=False).ids
            return Completion(ids, [-1.0] * len(ids), not text.endswith("</s>"), None, 0, None)

        async def main():
            episodes = GroupSampler(config, 99)
            try:
                return await episodes.run_group(
                    prompt or Prompt(QUESTION), 0, samples or len(turns), generate
                )
            finally:
                await episodes.close()

        return asyncio.run(main())


@pytest.fixture
def run(tmp_path):
    return Run(tmp_path)


def test_verls_form_gets_its_kwargs_and_its_text_extras_are_stored(run):
    batch = run("rewards.py:verl", "é</s>", kwargs={"bonus": 2, "table": {"a": 0.5}})
    assert numbers(batch.reward) == [2.5] and batch.info == ['{"pred": "é"}']


def test_forwarded_keywords_and_positional_parameters_work(run):
    assert numbers(run("rewards.py:forwards", "a</s>").reward) == [4]
    assert numbers(run("rewards.py:positional", "a</s>", kwargs={"bonus": 2}).reward) == [3]


@pytest.mark.parametrize(
    ("function", "kwargs", "message"),
    [
        ("rewards.py:verl", {}, "reward.function: .*bonus.*reward.kwargs"),
        ("rewards.py:verl", {"bonus": 1, "tabel": 2}, "reward.kwargs: .*tabel; did you mean table"),
        ("rewards.py:forwards", {"ground_truth": 1}, "reward.kwargs: ground_truth comes with each sample"),
        ("math", {"strict": True}, "reward.kwargs: has strict, but math takes none"),
    ],
)
def test_kwargs_that_do_not_fit_are_refused(run, function, kwargs, message):
    with pytest.raises(InputError, match=message):
        check_plugins(run.config(function, kwargs=kwargs))


def test_slimes_form_gets_args_and_a_sample(run):
    prompt = Prompt(QUESTION, "6", extra_info={"level": 3})
    kwargs = {"scale": 2, "reward_key": "total"}
    batch = run("for_slime.py:rm", "6</s>", "7</s>", "6", prompt=prompt, kwargs=kwargs)
    assert numbers(batch.reward) == [2, 0, 2] and batch.mask_sample.tolist() == [False, False, True]
    assert (batch.components["level"][0], batch.components["prompt_tokens"][0]) == (3, 5)
    assert json.loads(batch.info[0]) == {"prompt": "<s><user>q</s><assistant>"}


def test_a_setting_that_slimes_args_lacks_is_named(run):
    assert run("for_slime.py:plain", "6</s>").error[0].endswith("set reward.kwargs.rm_url")


def test_a_stored_number_reaches_the_reward_as_a_number(run):
    assert numbers(run("rewards.py:typed", "6</s>", "7</s>", prompt=Prompt(QUESTION, 6)).reward) == [1, 0]


@pytest.mark.parametrize(("special_tokens", "text"), [(False, "a"), (True, "[TOOL_CALLS]a")])
def test_a_reward_sees_the_conversation_and_special_tokens_if_asked(run, special_tokens, text):
    rollout = {"environment": f"{run.folder}/rewards.py:Twice", "max_turns": 2}
    turns = ["b</s>", "[TOOL_CALLS]a</s>"]
    batch = run("rewards.py:seen", *turns, samples=1, rollout=rollout, special_tokens=special_tokens)
    messages = [*QUESTION, {"role": "assistant", "content": "b"}, {"role": "user", "content": "again"}]
    assert json.loads(batch.info[0]) == {"heard": text, "text": text, "messages": messages}
    assert numbers(batch.reward) == [special_tokens]


@pytest.mark.parametrize("special_tokens", [False, True])
def test_built_ins_see_thinking_tags_that_are_special_tokens(run, special_tokens):
    run.use(TEMPLATE, ["[THINK]", "[/THINK]", "<SPECIAL_12>"])
    turns = [
        r"[THINK]\boxed{12}[/THINK]15<SPECIAL_12></s>",
        r"[THINK]\boxed{15}[/THINK]12</s>",
        "[THINK]15</s>",
    ]
    batch = run("gsm8k", *turns, prompt=Prompt(QUESTION, 15), special_tokens=special_tokens)
    assert numbers(batch.reward) == [1, 0, 0]


@pytest.mark.parametrize(
    ("ending", "special", "rewards"),
    [
        ("<think>\n", [], [1, 0, 0]),
        ("<think>", ["<think>", "</think>"], [1, 0, 0]),
        ("<think></think>", [], [1, 1, 1]),
    ],
)
def test_built_ins_know_that_the_template_opened_the_thinking(run, ending, special, rewards):
    run.use(TEMPLATE + "{{ " + json.dumps(ending) + " }}", special)
    turns = [r"\boxed{12}</think>15</s>", r"\boxed{15}, but", r"\boxed{15}</s>"]
    assert numbers(run("math", *turns, prompt=Prompt(QUESTION, 15)).reward) == rewards
