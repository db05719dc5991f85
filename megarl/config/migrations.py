"""Lets the configs that earlier releases stored still open and resume.

Since then, keys have been removed, defaults have changed, and secrets are no longer silently left out.
"""

import copy
import re
from collections.abc import Collection, Iterator, Mapping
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
# For each key of `data` that earlier releases did not have, the value that describes what they did.
OLD_DEFAULTS = {"answers_as_text": True, "strict": False, "join_prompt_columns": False, "image_key": []}
# A stored config spells out every section and key, and a recipe names only a few. The first release had
# these sections and these keys of `data`; later ones have more.
_FIRST_RELEASE_SECTIONS = frozenset(
    {"model", "run", "checkpoint", "cluster", "data", "reward"}
    | {"rollout", "validation", "actor", "critic", "algorithm", "mask"}
)
_LATER_SECTIONS = frozenset({"teacher", "reference", "tasks"})
_FIRST_RELEASE_KEYS = frozenset(
    {"train", "validation", "prompt_key", "answer_key", "max_prompt_tokens", "chat_template"}
    | {"chat_template_args", "system_prompt", "prompt_suffix", "shuffle", "max_row_bytes"}
)
# Earlier releases left an entry out of these mappings if its name or its value looked like a secret.
KEYS_WITH_DROPPED_ENTRIES = ("reward.kwargs", "rollout.environment_args", "rollout.agent_args")
_DROPPED_NAME = re.compile(
    r"(?i:(^|[_-])(token|secret|password|credentials?|authorization"
    r"|(api|access|auth|engine|private|secret)[_-]?key))$|_KEY$"
)
_DROPPED_URL = re.compile(r"://[^/@\s]*:[^/@\s]+@|://\S*[?&](api[_-]?key|key|(access_)?token)=")


def is_stored_config(top_level_names: Collection[str]) -> bool:
    """Whether a run wrote the YAML file with these names at its top level, as opposed to a person."""
    sections = (_FIRST_RELEASE_SECTIONS | _LATER_SECTIONS).intersection(top_level_names)
    return "format_version" in top_level_names and len(sections) >= len(_FIRST_RELEASE_SECTIONS)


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
