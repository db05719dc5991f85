"""Tries the chat template on a run's prompts, so that a mismatch shows before any worker starts."""

from collections.abc import Iterable
from pathlib import Path

from megarl.chat.tokenizer import ChatTokenizer, require_chat_template
from megarl.chat.tools import IGNORED_TOOLS, describes_tools
from megarl.config.schema.data import DataConfig
from megarl.data.prompt import Prompt
from megarl.data.suspect_rows import refuse_if_strict


def check_chat_template(
    folder: Path, config: DataConfig, prompts: Iterable[Prompt] = (), *, has_agent: bool = False
) -> None:
    """Raises InputError if the model in `folder` lacks a template that it needs, or cannot render a prompt.

    One prompt is rendered for each sequence of roles. Without prompts, no tokenizer is loaded.
    An agent passes tools in its own requests, so with one, the template need not show a prompt's tools.
    """
    require_chat_template(folder, config)
    one_per_shape: dict[tuple[tuple[str, ...], bool], Prompt] = {}
    needs_tools: Prompt | None = None  # the first prompt whose tools only the template could show
    for prompt in prompts:
        tools = prompt.tools
        roles = tuple(message["role"] for message in prompt.messages)
        one_per_shape.setdefault((roles, bool(tools)), prompt)
        if needs_tools or has_agent or prompt.loss_multiplier == 0:
            continue
        if not describes_tools(prompt.messages, tools):
            needs_tools = prompt
    if not one_per_shape:
        return
    template = ChatTokenizer(folder, config).template
    for prompt in one_per_shape.values():
        is_answered = prompt.messages[-1]["role"] == "assistant"  # under SFT, which checks that turn itself
        messages = prompt.messages[:-1] if is_answered else prompt.messages
        template.render(messages, prompt.display_name, prompt.tools)
    if needs_tools and not template.shows_tools:
        refuse_if_strict(f"{needs_tools.display_name} has tools, but {IGNORED_TOOLS}", strict=config.strict)
