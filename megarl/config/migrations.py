"""What earlier releases' configs lack: keys whose default has changed, and entries that were dropped."""

import re
from collections.abc import Mapping
from typing import Any

from megarl.utils.env_references import variable_of

# What the releases that did not have the key did.
OLD_DEFAULTS = {"answers_as_text": True, "strict": False}
# A stored config spells out every key, so it has all of the first release's. A recipe names only a few.
_FIRST_RELEASE_KEYS = frozenset(
    {"train", "validation", "prompt_key", "answer_key", "max_prompt_tokens", "chat_template"}
    | {"chat_template_args", "system_prompt", "prompt_suffix", "shuffle", "max_row_bytes"}
)
# Those releases left an entry out of a mapping of arguments if its name or its value matched one of these.
_DROPPED_NAME = re.compile(
    r"(?i:(^|[_-])(token|secret|password|credentials?|authorization"
    r"|(api|access|auth|engine|private|secret)[_-]?key))$|_KEY$"
)
_DROPPED_URL = re.compile(r"://[^/@\s]*:[^/@\s]+@|://\S*[?&](api[_-]?key|key|(access_)?token)=")


def with_old_defaults(data: Any) -> Any:
    """Completes the `data` section of a config that an earlier release stored."""
    is_stored = isinstance(data, Mapping) and data.keys() >= _FIRST_RELEASE_KEYS
    return OLD_DEFAULTS | dict(data) if is_stored else data


def is_of_earlier_release(data: Any) -> bool:
    """Whether this is the `data` section of a config that an earlier release stored."""
    return isinstance(data, Mapping) and data.keys() >= _FIRST_RELEASE_KEYS and "strict" not in data


def with_dropped_entries(stored: Any, given: Any) -> Any:
    """Adds to an earlier release's `stored` arguments those of `given` that it would have dropped."""
    if isinstance(stored, list) and isinstance(given, list) and len(stored) == len(given):
        return list(map(with_dropped_entries, stored, given))
    if not (isinstance(stored, dict) and isinstance(given, dict)):
        return stored
    dropped = {
        name: value
        for name, value in given.items()
        if _DROPPED_NAME.search(str(name))
        or (not isinstance(value, dict) and (_DROPPED_URL.search(str(value)) or variable_of(value)))
    }
    return dropped | {name: with_dropped_entries(value, given.get(name)) for name, value in stored.items()}
