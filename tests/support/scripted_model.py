"""A tokenizer with a token for each byte, a template with tools and thinking, and a scripted engine."""

import asyncio
import json

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from megarl.engines.completion import Completion

SPECIAL = ["<system>", "<user>", "<assistant>", "<tool>", "</s>", "<eos2>"]
VOCAB = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet()), "ab"]
PLAIN = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}</s>{% endfor %}"
    "{{ '<assistant>' if add_generation_prompt }}"
)
# Like Qwen3's, it cuts the thinking from earlier turns.
WITH_TOOLS = (
    "{% if tools %}<system>{{ tools | map(attribute='function.name') | join(',') }}</s>{% endif %}"
    "{% for m in messages %}<{{ m.role }}>{{ m.content.split('</think>')[-1] }}"
    "{% for c in m.tool_calls %}<tool_call>\n"
    '{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}'
    "\n</tool_call>{% endfor %}</s>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{{ '<think>' if open_thinking }}"
    "{{ '<think></think>' if enable_thinking is defined and enable_thinking is false }}{% endif %}"
)

TOKENIZER = Tokenizer(models.BPE({token: i for i, token in enumerate(VOCAB)}, [("a", "b")]))
TOKENIZER.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
TOKENIZER.decoder = decoders.ByteLevel()
TOKENIZER.add_special_tokens(SPECIAL)


def save_tokenizer(folder, template):
    TOKENIZER.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"eos_token": "</s>", "chat_template": template})
    )
    return folder


def as_sampled(text):
    """Encodes "ab" as two tokens, unlike the tokenizer, so that tests notice any re-tokenising."""
    ids = TOKENIZER.encode(text).ids
    return [part for i in ids for part in ([VOCAB.index("a"), VOCAB.index("b")] if VOCAB[i] == "ab" else [i])]


def decode(ids):
    return TOKENIZER.decode(list(ids), skip_special_tokens=False)


def decode_with_mask(ids, mask):
    """Returns the text with the tokens that train in «»."""
    pieces = (
        f"«{decode([token])}»" if trains else decode([token]) for token, trains in zip(ids, mask, strict=True)
    )
    return "".join(pieces).replace("»«", "")


def tool_call_text(name, arguments):
    return f'<tool_call>\n{{"name":"{name}","arguments":{arguments}}}\n</tool_call>'


class ScriptedEngine:
    """Stands in for SGLang. It returns its texts in order, and then repeats the last.

    Limits and stop strings apply, and exceptions are raised. Requests wait while `gate` is cleared.
    """

    def __init__(self, *script):
        self.script = list(script)
        self.requests = []
        self.images = []  # of each request
        self.gate = asyncio.Event()
        self.gate.set()

    async def __call__(self, input_ids, max_tokens, stop=(), images=()):
        self.requests.append((input_ids, max_tokens))
        self.images.append(list(images))
        text = self.script.pop(0) if len(self.script) > 1 else self.script[0]
        await self.gate.wait()
        if isinstance(text, Exception):
            raise text
        stop_string = next((each for each in stop if each in text), None)
        ids = as_sampled("".join(text.partition(stop_string)[:2]) if stop_string else text)
        is_cut = len(ids) > max_tokens
        ids = ids[:max_tokens]
        return Completion(ids, [-1.0] * len(ids), is_cut, None if is_cut else stop_string, 0)

    async def wait_for_requests(self, count):
        async with asyncio.timeout(60):
            while len(self.requests) < count:
                await asyncio.sleep(0.005)
