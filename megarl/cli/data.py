"""`megarl data`: the prompts as they are read."""

import hashlib
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from json import dumps
from typing import TYPE_CHECKING, Annotated

import typer

from megarl.errors import InputError

if TYPE_CHECKING:
    from megarl.config import Config
    from megarl.data import Prompt
    from megarl.data.load import PackedPrompts
    from megarl.episodes.chat import Chat

SHOWN_PROMPTS = 3
SHOWN_SOURCES = 10
SHOWN_CHARACTERS = 300
SHOWN_LINES = 40  # of a templated prompt


def data(
    file: Annotated[str, typer.Argument(help="A prompt file, a Hugging Face data set or a generated task.")],
    overrides: Annotated[
        list[str] | None, typer.Argument(help="Settings such as data.prompt_key=question.")
    ] = None,
    json: Annotated[bool, typer.Option("--json", help="Print every row, as JSON.")] = False,
    render: Annotated[
        bool, typer.Option("--render", help="Add each row's templated text and its tokens. Needs model.path.")
    ] = False,
) -> None:
    """Show the prompts as they are read."""
    from megarl.config import load_config
    from megarl.data import load_prompts

    config = load_config(None, overrides or [])
    prompts = load_prompts([file], config.data, key="FILE")
    chat = _load_chat(config, prompts) if render else None
    if json:
        sys.stdout.writelines(_as_json(prompts, chat))
        for line in _findings(prompts):
            print(_printable(line), file=sys.stderr)
    else:
        for line in _summary(prompts, chat, config.data.max_prompt_tokens):
            print(_printable(line))


def _load_chat(config: "Config", prompts: Sequence["Prompt"]) -> "Chat":
    from megarl.episodes.chat import Chat, check_chat_template
    from megarl.models.folder import model_folder

    if config.model.path is None:
        raise InputError("--render: needs model.path=FOLDER, or a hub name, for the tokenizer")
    folder = model_folder(config.model.path, weights=False)
    check_chat_template(folder, config.data, prompts)
    return Chat(folder, config.data)


def _rendered(prompt: "Prompt", chat: "Chat") -> tuple[str, int]:
    """The text that the model reads, and how many tokens that is."""
    name = f"prompt {prompt.index + 1:,}"
    text = chat.template.render(prompt.messages, name, prompt.tools)
    return text, len(chat.prompt(prompt.messages, name, tools=prompt.tools))


def _lengths(prompts: Sequence["Prompt"], chat: "Chat", limit: int | None) -> str:
    counts = sorted(_rendered(prompt, chat)[1] for prompt in prompts)
    line = f"tokens: {counts[0]:,} to {counts[-1]:,}, median {counts[len(counts) // 2]:,}"
    return (
        f"{line}; {sum(count > limit for count in counts):,} over data.max_prompt_tokens" if limit else line
    )


def _shown_text(prompt: "Prompt", chat: "Chat") -> Iterator[str]:
    text, tokens = _rendered(prompt, chat)
    lines = text.splitlines(keepends=True)
    if len(lines) > SHOWN_LINES:
        lines[SHOWN_LINES // 2 : -SHOWN_LINES // 2] = ["..."]
    yield f"text ({tokens:,} tokens):"
    yield from (f"  {line}" for line in lines)


def _as_json(prompts: Sequence["Prompt"], chat: "Chat | None") -> Iterator[str]:
    """In pieces, so that a large data set is never held as one string."""
    yield '{"rows": ['
    for p in prompts:
        row = {"messages": p.messages, "answer": p.answer, "loss_multiplier": p.loss_multiplier}
        if p.tools:
            row["tools"] = p.tools
        if chat:
            row["text"], row["tokens"] = _rendered(p, chat)
        yield (",\n" if p.index else "\n") + dumps(row, default=str)
    yield "\n]}\n"


def _findings(prompts: "PackedPrompts") -> Iterator[str]:
    (reading,) = prompts.readings
    answer = f"the answer from {reading.answer_column!r}" if reading.answer_column else "no answer"
    yield f"columns: the prompt from {reading.prompt_column!r}, {answer}"
    yield f"duplicates: {_duplicates(prompts)}"


def _duplicates(prompts: Sequence["Prompt"]) -> str:
    first_seen: dict[bytes, int] = {}
    repeats, conflicts = [], []
    for prompt in prompts:
        digest = hashlib.sha256(dumps(prompt.messages, sort_keys=True, default=str).encode()).digest()
        first = first_seen.setdefault(digest, prompt.index)
        if first != prompt.index:
            repeats.append((prompt.index, first))
            if prompts[first].answer != prompt.answer:
                conflicts.append((prompt.index, first))
    if not repeats:
        return "none"
    later, earlier = (conflicts or repeats)[0]
    example = f"prompt {later + 1:,} repeats prompt {earlier + 1:,}"
    return f"{len(repeats):,} ({len(conflicts):,} with another answer); {example}"


def _summary(prompts: "PackedPrompts", chat: "Chat | None", limit: int | None) -> Iterator[str]:
    sources: Counter[str] = Counter()
    unanswered = masked = 0
    for prompt in prompts:
        sources[prompt.data_source] += 1
        unanswered += not prompt.answer
        masked += not prompt.loss_multiplier
    yield f"prompts: {len(prompts):,} ({unanswered:,} without an answer, {masked:,} with loss_multiplier 0)"
    counts = ", ".join(f"{name} ({count:,})" for name, count in sources.most_common(SHOWN_SOURCES))
    yield f"data sources: {counts}{', ...' if len(sources) > SHOWN_SOURCES else ''}"
    yield from _findings(prompts)
    if chat:
        yield _lengths(prompts, chat, limit)
    for prompt in prompts[:SHOWN_PROMPTS]:
        yield ""
        for message in prompt.messages:
            yield f"{message['role']}: {message['content']}"
        yield f"answer: {prompt.answer}"
        if prompt.extra_info:
            yield f"extra_info: {prompt.extra_info}"
        if prompt.loss_multiplier != 1:
            yield f"loss_multiplier: {prompt.loss_multiplier:g}"
        if chat:
            yield from _shown_text(prompt, chat)
    if len(prompts) > SHOWN_PROMPTS:
        yield ""
        yield f"... and {len(prompts) - SHOWN_PROMPTS:,} more; --json prints them all"


def _printable(line: str) -> str:
    """Shortened in the middle, as answers come last, with control and unprintable characters spelt out."""
    if len(line) > SHOWN_CHARACTERS:
        line = f"{line[: SHOWN_CHARACTERS // 2]} ... {line[-SHOWN_CHARACTERS // 2 :]}"
    line = "".join(c if c.isprintable() else repr(c)[1:-1] for c in line)
    encoding = sys.stdout.encoding or "utf-8"
    return line.encode(encoding, "backslashreplace").decode(encoding)
