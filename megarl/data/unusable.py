"""Finds the parts of a row that the run would leave out: images, and tools that nothing offers."""

import re
from collections.abc import Iterator
from typing import Any

from megarl.data.prompt import Prompt
from megarl.data.suspect_rows import Doubt

# The columns of verl's, slime's and TRL's rows, with the mark that stands for an item in the text.
_MEDIA_MARKS = {name: f"<{kind}>" for kind in ("image", "video", "audio") for name in (kind, f"{kind}s")}
_MEDIA_TEXT = re.compile(
    r"""\bdata:(image|video|audio)/|\.(png|jpe?g|gif|webp|bmp|tiff?|mp4|mov|webm|wav|mp3|flac)(['"?]|$)"""
    r"""|['"]bytes['"]: b['"]""",
    re.IGNORECASE,
)
_SCHEMA_KEY = re.compile(r"""(name|title|function|description|parameters)["']\s*:""")
_AGENT_LOOP_KEYS = ("tools_kwargs", "interaction_kwargs")  # in verl's `extra_info`
_FACTS_OF_RESPONSE = ("truncated", "response_tokens")  # added to a reward function's `extra_info`
_NEEDS_TURNS = "set rollout.agent or rollout.environment, which find it in prompt.extra_info"


def media(prompt: Prompt) -> Iterator[Doubt]:
    cause = "holds what the model would never see, as megarl trains on text only"
    for holder in (prompt.extra_info, *prompt.messages):
        for name, value in holder.items():
            if name not in _MEDIA_MARKS or _is_empty(value):
                continue
            mark = _MEDIA_MARKS[name]
            if any(mark in message["content"] for message in prompt.messages):
                yield Doubt(name, f"{cause}: {mark} would stay as it is", "leave these rows out")
            elif _holds_media(value):
                yield Doubt(name, cause, "leave these rows out, or rename it if only your own code reads it")


def agent_loop(prompt: Prompt) -> Iterator[Doubt]:
    """For a run that takes a single turn."""
    info, cause = prompt.extra_info, "asks for turns with tools or a user, but the run would sample only one"
    name = info.get("agent_name")
    # Other data sets give that column the name of a speaker.
    is_verls = isinstance(name, str) and ("reward_model" in info or name.endswith("_agent"))
    if is_verls and name and "single_turn" not in name:
        yield Doubt(f"agent_name: {name}", cause, _NEEDS_TURNS)
    for key in _AGENT_LOOP_KEYS:
        if key in info and not _is_empty(info[key]):
            yield Doubt(key, cause, _NEEDS_TURNS)


def unreadable_tools(prompt: Prompt) -> Iterator[Doubt]:
    """For a run without an environment or an agent, which may read the column in its own way."""
    tools = prompt.extra_info.get("tools")
    if tools is not None and _SCHEMA_KEY.search(str(tools)) and not prompt.tools:
        yield Doubt(
            str(tools),
            "in `tools` is not a list of functions' schemas, so the model gets no tools",
            "give each a name and parameters, or rename the column if it means something else",
        )


def replaced_keys(prompt: Prompt) -> Iterator[Doubt]:
    """For a run with a reward function of the user's own."""
    for key in _FACTS_OF_RESPONSE:
        if key in prompt.extra_info:
            cause = "would not reach the reward function: that key of extra_info describes the response"
            yield Doubt(key, cause, "rename it")


def _is_empty(value: Any) -> bool:
    """Also what Parquet and CSV leave of a nested value that only other rows have."""
    if isinstance(value, list | dict):
        return all(map(_is_empty, value.values() if isinstance(value, dict) else value))
    return value is None or (isinstance(value, str) and value.strip() in ("", "[]", "{}"))


def _holds_media(value: Any) -> bool:
    """Unlike the name of a container's image, say."""
    if isinstance(value, list | dict):
        return any(map(_holds_media, value.values() if isinstance(value, dict) else value))
    if isinstance(value, str):
        return bool(_MEDIA_TEXT.search(value))
    return not isinstance(value, int | float | None)  # bytes, or what `datasets` has decoded
