"""Groups of single-turn and environment episodes, with a scripted engine and a byte-level tokenizer."""

import asyncio
import json
import math
import pickle

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from megarl.chat.tokenizer import ChatTokenizer
from megarl.config import Config
from megarl.config.schema.data import DataConfig
from megarl.data.prompt import Prompt
from megarl.engines.completion import Completion
from megarl.errors import InputError
from megarl.rollout.groups import GroupSampler
from megarl.rollout.template_checks import check_chat_template

SPECIAL = ["<s>", "<user>", "</s>", "<assistant>", "<tool>", "<x>", "<y>", "<eos2>"]
MERGES = [("a", "b"), ("c", "#")]
VOCAB = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet()), "ab", "c#"]
TEMPLATE = "<s>{% for m in messages %}<{{ m.role }}>{{ m.content }}</s>{% endfor %}<assistant>"
PLUGINS = """
import asyncio
from pathlib import Path
from megarl.envs import Step

def reward(data_source, solution_str, ground_truth, extra_info):
    if solution_str == "!":
        raise KeyError("no good")
    if solution_str == "f":
        return 0.5
    mask = solution_str == "m"
    return {"score": len(solution_str), solution_str: 1, "mask_sample": mask, "extra_info": extra_info}

def still_open(solution_str, ground_truth):
    return float(not Path(ground_truth).exists())

class Game:
    def __init__(self, reply="o", opening="", note=None):
        self.reply, self.opening, self.note = reply, opening, note

    async def reset(self, prompt):
        prompt.messages[0]["content"] += self.opening
        return prompt.messages

    async def step(self, turn):
        if turn.text == "!":
            raise KeyError("no good")
        if turn.text == "w":
            await asyncio.Event().wait()
        if turn.text == "t":
            return "o", 1.0
        components = {"turns": 1, "last": turn.last}
        return Step(None if turn.text == "z" else self.reply, 1.0, components, turn.text == "m")

    async def close(self):
        if self.note:
            Path(self.note).write_text("closed")
"""


def ids(tokens):
    return [VOCAB.index(token) for token in tokens.split()]


def token_names(rows):
    return [" ".join(VOCAB[token] for token in row) for row in rows.tolist()]


def sampled_turn(tokens, stop=None, truncated=False, version=0, experts=None):
    sampled = ids(tokens)
    return Completion(sampled, [-1.0] * len(sampled), truncated, stop, version, experts)


def numbers(values):
    return [None if math.isnan(value) else value for value in values.tolist()]


def save_tokenizer(folder, template=TEMPLATE):
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(VOCAB)}, MERGES))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


class Harness:
    """Runs a group whose engine gives the scripted completions in order, and notes its requests."""

    def __init__(self, folder):
        self.folder = folder
        self.requests = []
        save_tokenizer(folder)
        (folder / "plugins.py").write_text(PLUGINS)

    def __call__(
        self,
        *script,
        samples=1,
        prompt=None,
        limit=99,
        graded=False,
        game=None,
        function="reward",
        **sections,
    ):
        plugins = self.folder / "plugins.py"
        script = list(script)
        config = Config(model={"path": str(self.folder)}, **sections)
        config = config.updated(
            {"reward.workers": 1, "reward.function": f"{plugins}:{function}" if graded else None}
        )
        if game is not None:
            config = config.updated(
                {"rollout.environment": f"{plugins}:Game", "rollout.environment_args": game}
            )

        async def generate(input_ids, room, images=()):
            self.requests.append((input_ids, room))
            completion = script.pop(0)
            if isinstance(completion, Exception):
                raise completion
            if completion is None:
                await asyncio.Event().wait()
            return completion

        async def main():
            sampler = GroupSampler(config, limit)
            try:
                return await sampler.run_group(prompt or user_prompt("q"), 5, samples, generate)
            finally:
                await sampler.close()
                assert len(asyncio.all_tasks()) == 1

        return asyncio.run(main())


def user_prompt(text, **fields):
    return Prompt([{"role": "user", "content": text}], **fields)


@pytest.fixture
def run_group(tmp_path):
    return Harness(tmp_path)


def test_a_group_of_single_turns(run_group):
    prompt = user_prompt("q", data_source="quiz", extra_info={"level": 3}, loss_multiplier=0.5, index=9)
    script = [
        sampled_turn("a b </s>", version=4),
        sampled_turn("f </s>"),
        sampled_turn("m", truncated=True),
        sampled_turn("! </s>"),
    ]
    batch = run_group(*script, samples=4, prompt=prompt, graded=True)
    assert token_names(batch.prompt_ids) == ["<s> <user> q </s> <assistant>"] * 4  # one BOS
    assert token_names(batch.response_ids) == ["a b </s>", "f </s>", "m", "! </s>"]  # not "ab"
    assert batch.response_text == ["ab", "f", "m", "!"]
    assert numbers(batch.reward) == [2, 0.5, 1, None]
    assert {name: numbers(column) for name, column in batch.components.items()} == {
        "ab": [1, None, None, None],
        "m": [None, None, 1, None],
        "level": [3, None, 3, None],
        "truncated": [0, None, 1, None],
        "response_tokens": [3, None, 1, None],
    }
    assert batch.truncated.tolist() == batch.mask_sample.tolist() == [False, False, True, False]
    assert batch.error[:3] == [""] * 3 and batch.error[3].endswith("KeyError: 'no good'")
    assert batch.weight_version.tolist() == [4, 0, 0, 0]
    assert (batch.group[0], batch.prompt_index[0], batch.loss_multiplier[0]) == (5, 9, 0.5)
    assert batch.data_source[0] == "quiz" and "routed_experts" not in batch
    assert prompt.extra_info == {"level": 3}


@pytest.mark.parametrize("tokens", ["a b <eos2>", "a </s>", "</s>"])
def test_a_sampled_eos_trains_and_does_not_truncate_even_at_the_limit_or_as_pad_token(run_group, tokens):
    batch = run_group(sampled_turn(tokens), rollout={"max_new_tokens": 3})
    assert token_names(batch.response_ids) == [tokens]
    assert batch.response_mask.values.all() and not batch.truncated[0]


def test_earlier_assistant_turns_do_not_train(run_group):
    roles = ["user", "assistant", "user"]
    batch = run_group(
        sampled_turn("x y </s>"), prompt=Prompt([{"role": role, "content": "q"} for role in roles])
    )
    assert token_names(batch.prompt_ids) == ["<s> <user> q </s> <assistant> q </s> <user> q </s> <assistant>"]
    assert batch.response_mask.tolist() == [[True] * 3]


@pytest.mark.parametrize(
    ("tokens", "stop", "kept", "text"),
    [
        ("a b # #", "##", "a b </s>", "ab"),
        ("a c# #", "##", "a </s>", "ac"),  # a token that straddles the start goes; its text is still read
        ("#", "#", "</s>", ""),
        ("a Ã ©", "é", "a </s>", "a"),  # one character in two tokens
        ("Ã © #", "#", "Ã © </s>", "é"),
        ("a <x>", "<x>", "a </s>", "a"),
    ],
)
def test_eos_takes_the_place_of_a_stop_string(run_group, tokens, stop, kept, text):
    batch = run_group(sampled_turn(tokens, stop))
    assert (token_names(batch.response_ids), batch.response_text) == ([kept], [text])
    assert numbers(batch.logprobs.values) == [-1] * (len(kept.split()) - 1) + [None]
    assert batch.response_mask.values.all() and not batch.truncated[0]


def test_stop_tokens_can_be_kept(run_group):
    batch = run_group(sampled_turn("a c# #", "##"), rollout={"keep_stop_tokens": True})
    assert (token_names(batch.response_ids), batch.response_text) == (["a c# #"], ["ac"])


@pytest.mark.parametrize(
    "case",
    [
        {"prompt": user_prompt("12345678"), "limit": 10},  # 8 content and 4 template tokens
        {"prompt": user_prompt("q", loss_multiplier=0)},
        {"game": {"opening": "12345678"}, "limit": 10},
    ],
)
def test_nothing_is_generated_for_a_masked_prompt(run_group, case):
    batch = run_group(samples=2, actor={"replay_experts": True}, **case)
    assert batch.loss_multiplier.tolist() == [0, 0] and numbers(batch.reward) == [None, None]
    assert batch.response_ids.tolist() == batch.routed_experts.tolist() == [[], []]
    assert batch.error == ["", ""] and not run_group.requests


@pytest.mark.parametrize("game", [None, {}])
def test_a_huge_prompt_is_neither_tokenised_whole_nor_kept(run_group, monkeypatch, game):
    from transformers import TokenizersBackend

    encode = TokenizersBackend.encode
    sizes = []

    def noting_size(self, text, **options):
        sizes.append(len(text))
        return encode(self, text, **options)

    monkeypatch.setattr(TokenizersBackend, "encode", noting_size)
    batch = run_group(samples=16, prompt=user_prompt("word " * 300_000), game=game)
    assert batch.loss_multiplier.tolist() == [0] * 16 and batch.prompt_text[0].startswith("word word")
    assert max(sizes) < 2000 and len(pickle.dumps(batch)) < 10_000


def test_a_long_text_of_few_tokens_is_sampled(run_group):
    batch = run_group(sampled_turn("</s>"), prompt=user_prompt("<assistant>" * 995), limit=999)
    assert batch.prompt_ids.lengths.tolist() == [999]


def test_a_prompt_on_the_limit_is_sampled(run_group):
    assert run_group(
        sampled_turn("</s>"), prompt=user_prompt("12345678"), limit=12
    ).loss_multiplier.tolist() == [1]


@pytest.mark.parametrize("text", ["q", "<s>q"])
def test_without_a_template_there_is_one_bos(run_group, text):
    batch = run_group(
        sampled_turn("a </s>"),
        sampled_turn("z </s>"),
        prompt=user_prompt(text),
        game={},
        data={"chat_template": False},
    )
    assert (token_names(batch.prompt_ids), token_names(batch.response_ids)) == (
        ["<s> q"],
        ["a </s> o z </s>"],
    )


def test_an_engine_error_is_fatal_and_stops_the_group(run_group, tmp_path):
    with pytest.raises(TimeoutError, match="engine"):
        run_group(None, TimeoutError("engine"), samples=2, game={"note": str(tmp_path / "note")})
    assert (tmp_path / "note").read_text() == "closed"


def test_turns_are_appended_and_observations_masked(run_group):
    batch = run_group(
        sampled_turn("a b </s>", version=2),
        sampled_turn("m </s>", version=3),
        sampled_turn("z </s>", version=3),
        game={},
    )
    between = "<user> o </s> <assistant>"
    assert token_names(batch.response_ids) == [f"a b </s> {between} m </s> {between} z </s>"]
    mask = [True] * 3 + ([False] * 4 + [True] * 2) * 2
    assert batch.response_mask.tolist() == [mask]
    assert numbers(batch.logprobs.values) == [-1 if sampled else None for sampled in mask]
    assert run_group.requests[1] == (ids(f"<s> <user> q </s> <assistant> a b </s> {between}"), 1024 - 7)
    assert (batch.reward[0], batch.components["turns"][0], batch.weight_version[0]) == (3, 3, 2)
    assert batch.mask_sample[0] and not batch.truncated[0]


@pytest.mark.parametrize(
    ("first", "keep", "tokens", "trained"),
    [
        (sampled_turn("a #", "#"), None, "a # </s>", [True, True, False]),
        (sampled_turn("a #", "#"), False, "a </s>", [True, True]),
        (sampled_turn("a <eos2>"), None, "a <eos2>", [True, True]),
    ],
)
def test_a_turn_gets_exactly_one_end_token(run_group, first, keep, tokens, trained):
    batch = run_group(first, sampled_turn("z </s>"), game={}, rollout={"keep_stop_tokens": keep})
    assert token_names(batch.response_ids) == [f"{tokens} <user> o </s> <assistant> z </s>"]
    assert batch.response_mask.tolist() == [trained + [False] * 4 + [True] * 2]


def test_sampled_tokens_stay_even_if_the_template_rewrites_earlier_turns(run_group, tmp_path):
    # As Qwen3's does: it cuts the thinking from earlier turns, and puts empty thinking into the latest.
    content = "{{ '<x><y>' if m.role == 'assistant' }}{{ m.content.split('<y>')[-1] }}"
    save_tokenizer(tmp_path, TEMPLATE.replace("{{ m.content }}", content).replace("</s>", "</s>."))
    batch = run_group(
        sampled_turn("<x> h <y> a </s>"),
        sampled_turn("z </s>"),
        game={"reply": [{"role": "tool", "content": "o"}]},
    )
    assert token_names(batch.response_ids) == ["<x> h <y> a </s> . <tool> o </s> . <assistant> z </s>"]


def test_reaching_the_turn_limit_does_not_truncate(run_group):
    batch = run_group(
        sampled_turn("a </s>"), sampled_turn("b c </s>"), game={}, graded=True, rollout={"max_turns": 2}
    )
    assert token_names(batch.response_ids) == ["a </s> <user> o </s> <assistant> b c </s>"]
    assert not batch.truncated[0] and batch.components["last"][0] == 1
    assert batch.reward[0] == 1 + 1 + len("bc") and batch.components["response_tokens"][0] == 9


@pytest.mark.parametrize(("cap", "tokens"), [(6, "a </s>"), (7, "a </s> <user> o </s> <assistant> b")])
def test_running_out_of_tokens_truncates_on_a_turn_of_the_model(run_group, cap, tokens):
    batch = run_group(
        sampled_turn("a </s>"), sampled_turn("b", truncated=True), game={}, rollout={"max_new_tokens": cap}
    )
    assert token_names(batch.response_ids) == [tokens] and batch.truncated[0]


def test_an_environments_error_fails_only_its_own_sample(run_group):
    script = [sampled_turn(f"{text} </s>") for text in "!wtz"]
    batch = run_group(*script, samples=4, game={}, reward={"timeout": 2})
    batch = batch.select([batch.response_text.index(text) for text in "!wtz"])  # they ask in any order
    assert numbers(batch.reward) == [None, None, None, 1]
    for error, part in zip(batch.error, ["no good", "reward.timeout", "Step, not tuple", ""], strict=True):
        assert part in error


def test_the_reward_function_runs_before_the_environment_is_closed(run_group, tmp_path):
    note = tmp_path / "note"
    prompt = Prompt([{"role": "user", "content": "q"}], str(note))
    batch = run_group(
        sampled_turn("z </s>"), prompt=prompt, game={"note": str(note)}, graded=True, function="still_open"
    )
    assert numbers(batch.reward) == [2] and note.read_text() == "closed"


def test_an_error_in_reset_fails_the_sample(run_group):
    batch = run_group(game={"opening": 3})
    assert "TypeError" in batch.error[0] and numbers(batch.reward) == [None]
    assert batch.loss_multiplier.tolist() == [1] and batch.response_ids.tolist() == [[]]


def test_each_sample_has_its_own_copy_of_the_prompt(run_group):
    batch = run_group(sampled_turn("z </s>"), sampled_turn("z </s>"), samples=2, game={"opening": "!"})
    assert token_names(batch.prompt_ids) == ["<s> <user> q ! </s> <assistant>"] * 2


def test_earlier_turns_keep_their_routed_experts(run_group):
    first = sampled_turn("a </s>", experts=np.full((6, 2), 1))
    second = sampled_turn("z </s>", experts=np.full((12, 2), 2))
    batch = run_group(first, second, game={}, actor={"replay_experts": True})
    assert batch.routed_experts.tolist() == [[1] * 12 + [2] * 12 + [-1] * 2]


def test_a_substituted_eos_has_no_experts(run_group):
    batch = run_group(
        sampled_turn("a # # #", "###", experts=np.arange(8)[:, None]), actor={"replay_experts": True}
    )
    assert batch.routed_experts.tolist() == [[0, 1, 2, 3, 4, 5, -1]]


def test_a_template_gets_its_arguments_and_its_errors_name_the_prompt(run_group, tmp_path):
    save_tokenizer(tmp_path, "{{ word if word else raise_exception('roles must alternate') }}")
    assert token_names(
        run_group(sampled_turn("</s>"), data={"chat_template_args": {"word": "w"}}).prompt_ids
    ) == ["w"]
    with pytest.raises(InputError, match=r"prompt 7 of quiz: .*roles must alternate"):
        run_group(prompt=user_prompt("q", index=7, data_source="quiz"))


def test_a_missing_template_is_refused(tmp_path):
    save_tokenizer(tmp_path, None)
    with pytest.raises(InputError, match=r"data\.chat_template: .* no chat template"):
        check_chat_template(tmp_path, DataConfig())
    check_chat_template(tmp_path, DataConfig(chat_template=False))
    (tmp_path / "chat_template.jinja").write_text("ab")
    assert ChatTokenizer(tmp_path, DataConfig()).encode_prompt(user_prompt("q").messages, "") == ids("ab")
