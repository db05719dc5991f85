"""Reads earlier releases' configs: keys that were removed, defaults that changed, and dropped entries."""

import copy
import re
from collections.abc import Iterator, Mapping
from typing import Any

from megarl.utils.env_references import variable_of

# For each key that is gone: the value that describes what megarl does now, and advice for any other value.
_REMOVED_KEYS = {
    "rollout.isolate": (
        True,
        "Every episode now has its own process, so episodes share no variables. Delete the key, keep shared "
        "state in a file or a server, and use rollout.max_episodes to limit how many run at once",
    ),
}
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


def without_removed_keys(tree: Any) -> Any:
    """Returns a config's settings without the keys that no longer exist, whatever their values."""
    if not any(_find_removed_keys(tree)):
        return tree
    tree = copy.deepcopy(tree)
    for _, key, section in _find_removed_keys(tree):
        del section[key.partition(".")[2]]
    return tree


def removed_key_problems(tree: Any) -> list[str]:
    """Returns a message for each removed key whose value asks for something that megarl no longer does."""
    problems = []
    for prefix, key, section in _find_removed_keys(tree):
        current, advice = _REMOVED_KEYS[key]
        value = section[key.partition(".")[2]]
        # Compared as text, because the override of an unknown key is not parsed.
        if value is not None and str(value).lower() != str(current).lower():
            problems.append(f"{prefix}{key}: was removed. {advice}")
    return problems


def _find_removed_keys(tree: Any) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """Yields each one's task prefix (empty at the top level), its key, and the section that holds it."""
    if not isinstance(tree, dict):
        return
    owners = {"": tree}
    if isinstance(tree.get("tasks"), dict):
        owners |= {f"tasks.{name}.": task for name, task in tree["tasks"].items() if isinstance(task, dict)}
    for prefix, owner in owners.items():
        for key in _REMOVED_KEYS:
            section, _, name = key.partition(".")
            if isinstance(owner.get(section), dict) and name in owner[section]:
                yield prefix, key, owner[section]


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
