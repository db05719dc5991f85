"""What a user's code hands over: media, and text that a file or a terminal cannot take."""

import base64
import functools
import io
import json
import logging
import sys

import pytest
from PIL import Image

from megarl.chat.messages import MessageError, as_plain_json, normalize_environment_messages
from megarl.cli import main
from megarl.controller.display import Display
from megarl.rewards.score import failure, make_score

PICTURE = Image.new("RGB", (1, 1))


def saved(kind):
    PICTURE.save(file := io.BytesIO(), kind)
    return file.getvalue()


PNG = base64.b64encode(saved("png")).decode()
URL = f"data:image/png;base64,{PNG}"
FILES = {kind: saved(kind) for kind in ("png", "jpeg", "gif", "webp")}
MEDIA = {
    "OpenAI's part": [{"type": "text", "text": "see"}, {"type": "image_url", "image_url": {"url": "a.png"}}],
    "Anthropic's part": [{"type": "image", "source": {"type": "url", "url": "a.png"}}],
    "MCP's result": {"content": [{"type": "audio", "data": "AAAA"}]},
    "transformers' placeholder": [{"type": "image"}],
    "Pillow": {"screen": PICTURE},
    "a data URL": URL,
    "JSON text": json.dumps({"screenshot": URL}),
    "a dict's text": str({"screenshots": [PNG]}),
    **{f"{kind} bytes": data for kind, data in FILES.items()},
    **{f"{kind} in base64": base64.b64encode(data).decode() for kind, data in FILES.items()},
}


@pytest.mark.parametrize("kind", MEDIA)
def test_media_never_becomes_text(kind):
    with pytest.raises(MessageError, match="text only"):
        normalize_environment_messages([{"role": "tool", "content": MEDIA[kind]}], "", max_bytes=10)


def test_images_beside_the_content_are_not_dropped():
    message = {"role": "user", "content": "what is this?"}
    assert normalize_environment_messages([message | {"images": []}], "", max_bytes=999)
    with pytest.raises(MessageError, match="text only"):
        normalize_environment_messages([message | {"images": ["cat.png"]}], "", max_bytes=999)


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
    (message,) = normalize_environment_messages([{"role": "tool", "content": content}], "", max_bytes=999)
    assert message["content"] == (content if isinstance(content, str) else json.dumps(content))


def test_nesting_that_would_overflow_a_stack_fails_in_the_environments_own_process():
    deep = functools.reduce(lambda inner, _: [inner], range(700), [])
    with pytest.raises(MessageError, match="nested over 64 deep"):
        normalize_environment_messages([{"role": "tool", "content": "", "details": deep}], "", max_bytes=9999)
    with pytest.raises(MessageError, match="nested over 64 deep"):
        as_plain_json([{"name": "f", "parameters": {"enum": deep}}])


def test_errors_and_names_spell_out_what_a_file_or_a_terminal_cannot_take():
    text, shown = "é\ud83d\0\x1b[2J\x9b\r", r"é\ud83d\x00\x1b[2J\x9b\r"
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
