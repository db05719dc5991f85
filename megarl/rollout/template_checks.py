"""Tries the chat template on a run's prompts, so that a mismatch shows before any worker starts."""

from collections.abc import Iterable
from pathlib import Path

from megarl.chat.images import image_size
from megarl.chat.messages import images_of
from megarl.chat.placeholders import ImageSupport
from megarl.chat.tokenizer import ChatTokenizer, require_chat_template
from megarl.chat.tools import IGNORED_TOOLS, describes_tools
from megarl.config.schema.data import DataConfig
from megarl.data.prompt import Prompt
from megarl.data.suspect_rows import refuse_if_strict
from megarl.errors import InputError


def check_chat_template(
    folder: Path,
    config: DataConfig,
    prompts: Iterable[Prompt] = (),
    *,
    has_agent: bool = False,
    images: ImageSupport | None = None,
) -> None:
    """Raises InputError if the model in `folder` lacks a template that it needs, or cannot render a prompt.

    One prompt is rendered for each sequence of roles, and the processor is asked about each size of image.
    Without prompts, no tokenizer is loaded.
    An agent passes tools in its own requests, so with one, the template need not show a prompt's tools.
    """
    require_chat_template(folder, config)
    one_per_shape: dict[object, Prompt] = {}
    one_per_size: dict[tuple[int, int], tuple[str, str]] = {}  # an image's path, and its prompt's name
    needs_tools: Prompt | None = None  # the first prompt whose tools only the template could show
    for prompt in prompts:
        tools = prompt.tools
        roles = tuple((message["role"], bool(images_of([message]))) for message in prompt.messages)
        for path in images_of(prompt.messages):
            one_per_size.setdefault(image_size(path), (path, prompt.display_name))
        one_per_shape.setdefault((roles, bool(tools)), prompt)
        if needs_tools or has_agent or prompt.loss_multiplier == 0:
            continue
        if not describes_tools(prompt.messages, tools):
            needs_tools = prompt
    if not one_per_shape:
        return
    chat = ChatTokenizer(folder, config, images=images)
    template = chat.template
    for prompt in one_per_shape.values():
        is_answered = prompt.messages[-1]["role"] == "assistant"  # under SFT, which checks that turn itself
        messages = prompt.messages[:-1] if is_answered else prompt.messages
        template.render(messages, prompt.display_name, prompt.tools)
    for path, name in one_per_size.values():
        assert chat.placeholders  # or rendering would have failed
        try:
            chat.placeholders.span_ids(path)
        except InputError as error:
            raise error if error.key else InputError(f"{name}: {error}") from None
    if needs_tools and not template.shows_tools:
        refuse_if_strict(f"{needs_tools.display_name} has tools, but {IGNORED_TOOLS}", strict=config.strict)
