"""The chat templates that models were published with, a tokenizer for each, and conversations to try on them.

The templates are read from the installed `trl` package, where `NAME_training.jinja` is TRL's own version of
`NAME.jinja`, with the assistant's turns marked. The tokenizers have a token for each byte, and the family's
special tokens.
"""

import importlib.util
import json
import random
import re
from dataclasses import dataclass
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"  # without importing it


@dataclass(frozen=True)
class PublishedTemplate:
    name: str
    model_type: str
    bos: str | None
    stops: tuple[str, ...]  # as in the model's generation_config.json; the first is the tokenizer's EOS

    @property
    def source(self):
        return (FOLDER / f"{self.name}.jinja").read_text()

    @property
    def thinking_field(self):
        """The key of a message that the template reads thinking from, or None if it reads no such key."""
        return next((key for key in ("reasoning_content", "thinking") if f".{key}" in self.source), None)

    def save_tokenizer(self, folder, stops=None):
        """Writes a model folder without weights. Other `stops` make it a base model's, for example."""
        stops = stops or self.stops
        bytes_only = {token: i for i, token in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
        tokenizer = Tokenizer(models.BPE(bytes_only, []))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.decoder = decoders.ByteLevel()
        special = {*stops, *self.stops, self.bos or stops[0], *_SPECIAL.findall(self.source)}
        special |= set(_UNWRITTEN.get(self.model_type, ()))
        plain = {*_PLAIN.findall(self.source)}
        tokenizer.add_special_tokens(sorted(special))
        tokenizer.add_tokens(sorted(plain - special))
        folder.mkdir(parents=True, exist_ok=True)
        tokenizer.save(str(folder / "tokenizer.json"))
        settings = {"eos_token": stops[0], "bos_token": self.bos, "chat_template": self.source}
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
        stop_ids = [tokenizer.token_to_id(token) for token in stops]
        (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": stop_ids}))
        return folder


_SPECIAL = re.compile(
    r'<\|[\w"]+\|?>|<\w+\|>|\[/?[A-Z_]{4,}\]|\[gMASK\]|<sop>|<(?:start|end)_of_(?:turn|image)>'
)
# Single tokens that are not special, so that decoding never skips them. DeepSeek's have full-width bars.
_PLAIN = re.compile(r"</?(?:think|tool_call|tool_response|arg_key|arg_value)>|<\uff5c[\w▁]+\uff5c>")
_UNWRITTEN = {"gpt_oss": ["<|constrain|>"]}  # tokens that the model samples, and its template never writes

_DEEPSEEK = ("<\uff5cbegin▁of▁sentence\uff5c>", ("<\uff5cend▁of▁sentence\uff5c>",))
_QWEN = (None, ("<|im_end|>", "<|endoftext|>"))
_LLAMA2 = ("<s>", ("</s>",))
_NAMES = [
    ("deepseek_v3", _DEEPSEEK, "deepseekv3 deepseekv3_v2 deepseekv3_v3 deepseekv3_v4 deepseekv3_v5"),
    ("deepseek_v32", _DEEPSEEK, "deepseekv3_v6"),
    ("gemma3", ("<bos>", ("<eos>", "<end_of_turn>")), "gemma3"),
    ("glm4_moe", (None, ("<|endoftext|>", "<|user|>", "<|observation|>")), "glm4moe"),
    ("glm4_moe_lite", (None, ("<|endoftext|>", "<|user|>", "<|observation|>")), "glm4_7"),
    ("glm_moe_dsa", (None, ("<|endoftext|>", "<|user|>", "<|observation|>")), "glm5 glm5_2"),
    ("gpt_oss", ("<|startoftext|>", ("<|return|>", "<|endoftext|>", "<|call|>")), "gptoss"),
    (
        "llama",
        ("<|begin_of_text|>", ("<|eot_id|>", "<|end_of_text|>", "<|eom_id|>")),
        "llama3 llama3_1 llama3_1_v2 llama3_2",
    ),
    ("llama", ("<|im_start|>", ("<|im_end|>",)), "smollm2"),
    ("llama", _LLAMA2, "tinyllama"),
    ("mistral", _LLAMA2, "mistral mistral_v2 mistral_v3 mistral_7b_v0_3 mistral_nemo"),
    ("qwen2", _QWEN, "qwen2 qwen2_base qwen2_5 qwen2_5_v2 qwen2_5_base"),
    ("qwen2", _DEEPSEEK, "deepseek_r1_distill deepseek_r1_distill_v2"),
    ("qwen3", _QWEN, "qwen3 qwen3_v2 qwen3_instruct_2507 qwen3_instruct_2507_v2 qwen3_thinking_2507"),
    ("qwen3_moe", _QWEN, "qwen3_coder qwen3_coder_v2"),
    ("qwen3_next", _QWEN, "qwen3_coder_next"),
    ("idefics3", ("<|im_start|>", ("<end_of_utterance>",)), "smolvlm_v2"),
    ("qwen3_vl", _QWEN, "qwen3_vl"),
    ("qwen3_5", _QWEN, "qwen3_5_think qwen3_5_nothink qwen3_6 qwen3_6_v2 qwen3_8 qwen3_8_v2"),
]
TEMPLATES = {
    name: PublishedTemplate(name, model_type, *tokens)
    for model_type, tokens, names in _NAMES
    for name in names.split()
}


def _tool(name, **types):
    properties = {key: {"type": kind, "description": f"The {key}."} for key, kind in types.items()}
    parameters = {"type": "object", "properties": properties, "required": list(types)}
    function = {"name": name, "description": f"Runs {name}.", "parameters": parameters}
    return {"type": "function", "function": function}


TOOLS = [
    _tool("look_up", query="string", limit="integer"),
    _tool("write_note", text="string", pinned="boolean", tags="array"),
]
# Strings that look like other types, or that need escapes.
STRINGS = [
    "3.10",
    "true",
    "007",
    "null",
    'say "hi"',
    "a\\b",
    "two\nlines",
    '{"a": 1}',
    "x < y & z",
    "naïve 🙂",
]
_WORDS = ["No.", "I", "it", "final", "assistant", "42", "über", "🙂", "{{", "a<b", '"so"', "one\ntwo"]

# For each case, the functions that the first of the assistant's turns calls.
CASES = {
    "no_call": [],
    "one_call": ["look_up"],
    "call_with_text": ["write_note"],  # the message has content beside its call
    "several_calls": ["look_up", "write_note"],
    "one_function_twice": ["look_up", "look_up"],
    "broken_call": ["look_up"],  # its arguments are JSON text that was cut short
}


def conversation(case, seed, thinking=None):
    """Returns a question, the case's calls and their results, an answer, and one more question and answer.

    With an odd seed, a system message comes first. With `thinking`, each of the assistant's turns has some:
    under that key of the message, or for "tags", between <think> tags in its content. No text occurs twice.
    """
    choose = random.Random(f"{case} {seed}")

    def text():
        return " ".join([*choose.choices(_WORDS, k=choose.randint(1, 3)), f"#{choose.randrange(10**6):06}"])

    def turn(content, **fields):
        message = {"role": "assistant", "content": content, **fields}
        if thinking == "tags":
            return message | {"content": f"<think>\n{text()}\n</think>\n\n{content}"}
        return message | {thinking: text()} if thinking else message

    def call(index, name):
        value = choose.choice(STRINGS)
        arguments = {
            "look_up": {"query": value, "limit": choose.randrange(1000, 10000)},
            "write_note": {"text": value, "pinned": choose.random() < 0.5, "tags": [text(), "b"]},
        }[name]
        if case == "broken_call":
            arguments = json.dumps(arguments)[:-1]
        # Mistral's templates want ids of nine letters and digits.
        return {
            "id": f"call{index:05}",
            "type": "function",
            "function": {"name": name, "arguments": arguments},
        }

    messages = [{"role": "system", "content": text()}] if seed % 2 else []
    messages.append({"role": "user", "content": text()})
    if calls := [call(index, name) for index, name in enumerate(CASES[case])]:
        messages.append(turn(text() if case == "call_with_text" else "", tool_calls=calls))
        messages += [
            {"role": "tool", "name": c["function"]["name"], "tool_call_id": c["id"], "content": text()}
            for c in calls
        ]
    return [*messages, turn(text()), {"role": "user", "content": text()}, turn(text())]
