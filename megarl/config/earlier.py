"""Keys of `data` whose default has changed. A run that began under the old default keeps it."""

from collections.abc import Mapping
from typing import Any

# What the releases that did not have the key did.
OLD_DEFAULTS = {"answers_as_text": True, "strict": False}
# A stored config spells out every key, so it has all of the first release's. A recipe names only a few.
_FIRST_RELEASE_KEYS = frozenset(
    {"train", "validation", "prompt_key", "answer_key", "max_prompt_tokens", "chat_template"}
    | {"chat_template_args", "system_prompt", "prompt_suffix", "shuffle", "max_row_bytes"}
)


def with_old_defaults(data: Any) -> Any:
    """Completes the `data` section of a config that an earlier release stored."""
    is_stored = isinstance(data, Mapping) and data.keys() >= _FIRST_RELEASE_KEYS
    return OLD_DEFAULTS | dict(data) if is_stored else data
