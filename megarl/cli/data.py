"""`megarl data` shows the prompts of a source as megarl reads them, and optionally as the model does."""

import functools
import hashlib
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from json import dumps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from megarl.errors import InputError

if TYPE_CHECKING:
    from megarl.chat.messages import Message
    from megarl.chat.tokenizer import ChatTokenizer
    from megarl.config import Config
    from megarl.data import Prompt
    from megarl.data.dataset import PromptDataset
    from megarl.rollout.sft_rows import SFTRowBuilder

SHOWN_PROMPTS = 3
SHOWN_SOURCES = 10
SHOWN_CHARACTERS = 300
SHOWN_LINES = 40  # of a templated prompt


def data(
    file: Annotated[
        str, typer.Argument(help="A prompt file, shards, a Hugging Face data set or a generated task.")
    ],
    overrides: Annotated[
        list[str] | None, typer.Argument(help="Settings such as data.prompt_key=question.")
    ] = None,
    json: Annotated[bool, typer.Option("--json", help="Print every row, as JSON.")] = False,
    render: Annotated[
        bool, typer.Option("--render", help="Add each row's templated text and its tokens. Needs model.path.")
    ] = False,
    pass_rates: Annotated[
        Path | None,
        typer.Option(
            help="Take FILE as a run's folder, and write its prompts' history to this Parquet file."
        ),
    ] = None,
) -> None:
    """Show the prompts as they are read, or write a run's pass rate for each prompt."""
    from megarl.config import load_config

    if pass_rates:
        from megarl.runs.pass_rates import write_pass_rates

        if overrides or json or render:
            raise InputError("--pass-rates: takes a run's folder, and no settings or other options")
        step, count = write_pass_rates(Path(file), pass_rates)
        print(_printable(f"{pass_rates}: {count:,} prompts, as of the checkpoint of step {step}"))
        return
    config = load_config(None, overrides or [])
    prompts = _read(config, file)
    renderer = _renderer(config, prompts) if render else None
    if json:
        sys.stdout.writelines(_as_json(prompts, renderer))
        for line in _columns_and_duplicates(prompts):
            print(_printable(line), file=sys.stderr)
    else:
        for line in _summary(prompts, renderer, config.data.max_prompt_tokens):
            print(_printable(line))


def _read(config: "Config", file: str) -> "PromptDataset":
    if config.algorithm.objective == "rl":  # asking an objective for its source would take seconds of imports
        from megarl.rollout.plugin_checks import load_checked_prompts

        return load_checked_prompts(config, "FILE", [file])
    from megarl.controller.sources import choose_prompt_source

    return choose_prompt_source(config).read_files(config, "FILE", [file])


@dataclass(frozen=True)
class _RenderedRow:
    """One templated sequence, as the model reads it. Under SFT a conversation may need several."""

    text: str
    tokens: int
    turns: tuple[slice, ...] = ()  # under SFT, the parts of `text` that train
    trained_tokens: int = 0


type _Render = Callable[["Prompt"], list[_RenderedRow]]


def _renderer(config: "Config", prompts: Sequence["Prompt"]) -> _Render:
    from megarl.algorithms import load_objective
    from megarl.chat.tokenizer import ChatTokenizer
    from megarl.models.model_folder import model_folder
    from megarl.rollout.image_support import read_image_support
    from megarl.rollout.sft_checks import check_sft_rows
    from megarl.rollout.sft_rows import SFTRowBuilder
    from megarl.rollout.template_checks import check_chat_template

    if config.model.path is None:
        raise InputError("--render: needs model.path=FOLDER, or a hub name, for the tokenizer")
    folder = model_folder(config.model.path, weights=False)
    images = read_image_support(folder, config.model)
    check_chat_template(folder, config.data, prompts, has_agent=bool(config.rollout.agent), images=images)
    if load_objective(config).samples_responses:
        return functools.partial(_prompt_rows, ChatTokenizer(folder, config.data, images=images))
    builder = SFTRowBuilder(folder, config.data, images=images)
    check_sft_rows(builder, prompts)
    return functools.partial(_sft_rows, builder)


def _prompt_rows(chat: "ChatTokenizer", prompt: "Prompt") -> list[_RenderedRow]:
    name = prompt.origin
    text = chat.unmarked(chat.template.render(prompt.messages, name, prompt.tools))
    return [_RenderedRow(text, len(chat.encode_prompt(prompt.messages, name, tools=prompt.tools)))]


def _sft_rows(builder: "SFTRowBuilder", prompt: "Prompt") -> list[_RenderedRow]:
    rows = [(text, builder.tokenize(text)) for text in builder.render(prompt)]
    return [
        _RenderedRow(builder.chat.unmarked(text.text), len(row), text.turns, sum(row.response_mask))
        for text, row in rows
    ]


def _describe_lengths(prompts: Sequence["Prompt"], render: _Render, limit: int | None) -> str:
    counts = []
    trained = 0
    for rows in map(render, prompts):
        counts.append(max(row.tokens for row in rows))
        trained += sum(row.trained_tokens for row in rows)
    counts.sort()
    line = f"tokens: {counts[0]:,} to {counts[-1]:,}, median {counts[len(counts) // 2]:,}"
    if trained:
        line += f"; {trained:,} in the assistant's turns"
    if limit:
        line += f"; {sum(count > limit for count in counts):,} over data.max_prompt_tokens"
    return line


def _shown_text(row: _RenderedRow) -> Iterator[str]:
    text = row.text
    for turn in reversed(row.turns):
        text = f"{text[: turn.start]}[[{text[turn]}]]{text[turn.stop :]}"
    lines = text.splitlines(keepends=True)
    if len(lines) > SHOWN_LINES:
        lines[SHOWN_LINES // 2 : -SHOWN_LINES // 2] = ["..."]
    trained = f", of which the {row.trained_tokens:,} in [[ ]] train" if row.turns else ""
    yield f"text ({row.tokens:,} tokens{trained}):"
    yield from (f"  {line}" for line in lines)


def _rendered_fields(rows: list[_RenderedRow]) -> dict[str, Any]:
    """`text` and `tokens` describe the last row. Under SFT, `trained` lists the trained turns of all rows."""
    fields: dict[str, Any] = {"text": rows[-1].text, "tokens": rows[-1].tokens}
    if rows[-1].turns:
        fields["trained"] = [row.text[turn] for row in rows for turn in row.turns]
        fields["trained_tokens"] = sum(row.trained_tokens for row in rows)
    if len(rows) > 1:
        fields["earlier_texts"] = [row.text for row in rows[:-1]]
    return fields


def _as_json(prompts: Sequence["Prompt"], render: _Render | None) -> Iterator[str]:
    """Yields the JSON in pieces, so that a large data set is never held as one string."""
    yield '{"rows": ['
    for prompt in prompts:
        row = {
            "messages": prompt.messages,
            "answer": prompt.answer,
            "loss_multiplier": prompt.loss_multiplier,
        }
        if prompt.tools:
            row["tools"] = prompt.tools
        if render:
            row |= _rendered_fields(render(prompt))
        yield (",\n" if prompt.index else "\n") + dumps(row, default=str)
    yield "\n]}\n"


def _columns_and_duplicates(prompts: "PromptDataset") -> Iterator[str]:
    source = prompts.sources_read[0]  # shards all have the same columns
    answer = f"the answer from {source.answer_column!r}" if source.answer_column else "no answer"
    yield f"columns: the prompt from {source.prompt_column!r}, {answer}"
    yield f"duplicates: {_describe_duplicates(prompts)}"


def _describe_duplicates(prompts: Sequence["Prompt"]) -> str:
    first_seen: dict[bytes, int] = {}
    repeats = []
    conflicts = []  # repeats with a different answer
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


def _summary(prompts: "PromptDataset", render: _Render | None, limit: int | None) -> Iterator[str]:
    sources: Counter[str] = Counter()
    unanswered = masked = 0
    for prompt in prompts:
        sources[prompt.data_source] += 1
        unanswered += not prompt.answer and prompt.messages[-1]["role"] != "assistant"
        masked += not prompt.loss_multiplier
    yield f"prompts: {len(prompts):,} ({unanswered:,} without an answer, {masked:,} with loss_multiplier 0)"
    counts = ", ".join(f"{name} ({count:,})" for name, count in sources.most_common(SHOWN_SOURCES))
    yield f"data sources: {counts}{', ...' if len(sources) > SHOWN_SOURCES else ''}"
    yield from _columns_and_duplicates(prompts)
    if render:
        yield _describe_lengths(prompts, render, limit)
    for prompt in prompts[:SHOWN_PROMPTS]:
        yield ""
        for message in prompt.messages:
            yield f"{message['role']}: {_shown_content(message)}"
        if prompt.messages[-1]["role"] != "assistant":
            yield f"answer: {prompt.answer}"
        if prompt.extra_info:
            yield f"extra_info: {prompt.extra_info}"
        if prompt.loss_multiplier != 1:
            yield f"loss_multiplier: {prompt.loss_multiplier:g}"
        if render:
            for row in render(prompt):
                yield from _shown_text(row)
    if len(prompts) > SHOWN_PROMPTS:
        yield ""
        yield f"... and {len(prompts) - SHOWN_PROMPTS:,} more; --json prints them all"


def _shown_content(message: "Message") -> str:
    from megarl.chat.images import image_size
    from megarl.chat.messages import parts_of

    return "".join(
        part["text"]
        if part["type"] == "text"
        else "[image {} x {}]".format(*image_size(part["image_url"]["url"]))
        for part in parts_of(message)
    )


def _printable(line: str) -> str:
    """Escapes unprintable characters. A long line is shortened in the middle, because answers come last."""
    if len(line) > SHOWN_CHARACTERS:
        line = f"{line[: SHOWN_CHARACTERS // 2]} ... {line[-SHOWN_CHARACTERS // 2 :]}"
    line = "".join(c if c.isprintable() else repr(c)[1:-1] for c in line)
    encoding = sys.stdout.encoding or "utf-8"
    return line.encode(encoding, "backslashreplace").decode(encoding)
