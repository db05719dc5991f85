"""How messages are normalised, and what happens to media and to text that cannot be stored or printed."""

import base64
import copy
import functools
import io
import json
import logging
import sys

import pytest
from PIL import Image

from megarl.chat.images import ImageStore
from megarl.chat.messages import (
    MessageError,
    as_plain_json,
    normalize_environment_messages,
    normalize_message,
)
from megarl.cli import main
from megarl.controller.display import Display
from megarl.rewards.score import failure, make_score

PICTURE = Image.new("RGB", (1, 1))


def saved(kind):
    PICTURE.save(file := io.BytesIO(), kind)
    return file.getvalue()


PNG = base64.b64encode(saved("png")).decode()
URL = f"data:image/png;base64,{PNG}"
STORE = ImageStore(None)
FILES = {kind: saved(kind) for kind in ("png", "jpeg", "gif", "webp")}
MEDIA = {
    "a part within a result": {"parts": [{"type": "image_url", "image_url": {"url": "a.png"}}]},
    "MCP's result": {"content": [{"type": "audio", "data": "AAAA"}]},
    "Pillow": {"screen": PICTURE},
    "a data URL": URL,
    "JSON text": json.dumps({"screenshot": URL}),
    "a dict's text": str({"screenshots": [PNG]}),
    **{f"{kind} bytes": data for kind, data in FILES.items()},
    **{f"{kind} in base64": base64.b64encode(data).decode() for kind, data in FILES.items()},
}


@pytest.mark.parametrize("allow_any_content", [False, True])
@pytest.mark.parametrize(
    ("fields", "content"),
    [
        ({"content": "é"}, "é"),
        ({"content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]}, "ab"),
        ({"content": None}, ""),
        ({"tool_calls": [{"name": "f"}]}, ""),
    ],
)
def test_content_becomes_one_string_and_other_keys_stay(fields, content, allow_any_content):
    given = {"role": "gpt", "weight": 0, "own": [1]} | fields
    original = copy.deepcopy(given)
    assert normalize_message(given, allow_any_content=allow_any_content) == original | {"content": content}
    assert given == original


@pytest.mark.parametrize("allow_any_content", [False, True])
@pytest.mark.parametrize(
    ("value", "error"),
    [
        ("q", "needs a role and content"),
        ({"content": "q"}, "needs a role and content"),
        ({"role": "user"}, "needs a role and content"),
        ({"role": "user", "content": [{"type": "text"}]}, "must be text"),
        ({"role": "user", "content": [{"type": "video", "video": "a.mp4"}]}, "cannot train on video"),
        ({"role": "user", "content": [{"type": "input_audio"}]}, "cannot train on audio"),
        ({"role": "gpt", "content": [{"type": "image", "image": URL}]}, "writes only text"),
        ({"role": "user", "content": [{"type": "image", "image": URL, "max_pixels": 9}]}, "max_pixels"),
        ({"role": "user", "content": "\ud83d"}, "half of a character"),
    ],
)
def test_what_is_not_a_text_message_is_refused(value, error, allow_any_content):
    with pytest.raises(MessageError, match=error):
        normalize_message(value, allow_any_content=allow_any_content)


@pytest.mark.parametrize(("content", "text"), [(42, "42"), ({"x": [1]}, '{"x": [1]}'), (["é"], '["é"]')])
def test_other_content_is_refused_unless_it_may_become_json(content, text):
    message = {"role": "tool", "content": content}
    assert normalize_message(message, allow_any_content=True)["content"] == text
    with pytest.raises(MessageError, match="must be text"):
        normalize_message(message)


@pytest.mark.parametrize("kind", MEDIA)
def test_media_never_becomes_text(kind):
    with pytest.raises(MessageError, match="not a part of its content"):
        normalize_environment_messages(
            [{"role": "tool", "content": MEDIA[kind]}], "", max_bytes=10, images=STORE
        )


def test_images_beside_the_content_are_not_dropped():
    message = {"role": "user", "content": "what is this?"}
    assert normalize_environment_messages([message | {"images": []}], "", max_bytes=999, images=STORE)
    with pytest.raises(MessageError, match="not a part of its content"):
        normalize_environment_messages([message | {"images": ["cat.png"]}], "", max_bytes=999, images=STORE)


@pytest.mark.parametrize(
    "content",
    [
        f'<p>Hello</p><img src="{URL}">',
        "data:image/png is how such a URL begins",
        [{"type": "image", "name": "cat.png", "bytes": 120}],
        {"results": [{"type": "video", "title": "Cats", "url": "cats.html"}]},
        {"image": "python:3.12", "type": ["a", "list"]},
    ],
)
def test_text_about_images_is_text(content):
    (message,) = normalize_environment_messages(
        [{"role": "tool", "content": content}], "", max_bytes=999, images=STORE
    )
    assert message["content"] == (content if isinstance(content, str) else json.dumps(content))


def test_nesting_that_would_overflow_a_stack_fails_in_the_environments_own_process():
    deep = functools.reduce(lambda inner, _: [inner], range(700), [])
    with pytest.raises(MessageError, match="nested over 64 deep"):
        normalize_environment_messages(
            [{"role": "tool", "content": "", "details": deep}], "", max_bytes=9999, images=STORE
        )
    with pytest.raises(MessageError, match="nested over 64 deep"):
        as_plain_json([{"name": "f", "parameters": {"enum": deep}}])


def test_errors_and_component_names_escape_control_characters_and_surrogates():
    text = "é\ud83d\0\x1b[2J\x9b\r"
    shown = r"é\ud83d\x00\x1b[2J\x9b\r"
    assert failure(f"{text}\n\tso").error == f"{shown}\n\tso"
    assert make_score(1, {text: 2}).components == {shown: 2}


def test_a_component_that_the_terminal_cannot_encode_does_not_end_the_run(monkeypatch):
    terminal = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    monkeypatch.setattr(sys, "stdout", terminal)
    log = logging.getLogger("megarl")
    for owner, name in [(sys, "unraisablehook"), (log, "handlers"), (log, "propagate")]:
        monkeypatch.setattr(owner, name, getattr(owner, name))  # the command sets these for good
    monkeypatch.setattr(main, "app", lambda: Display().validation(0, {"val/reward/é": 1.0}))
    main.main()
    assert terminal.buffer.getvalue() == b"validation at step 0: \\xe9 1.000\n"
