"""Keeps secrets out of the copies of a config that are stored or sent to a logger."""

import re

from megarl.config.keys import change_texts, texts_in, traits_of
from megarl.config.schema import Config
from megarl.config.schema.section import Trait
from megarl.errors import InputError
from megarl.utils.credentials import PLACEHOLDER, hide_url_credentials, is_secret_name, remember_secrets
from megarl.utils.env_references import KeyPath, key_of, variable_of

# An environment variable's value is always text, even if it is a number or a bool, which is no secret.
# A long run of digits may still be a password.
_NUMBER_OR_BOOL = re.compile(r"(?i)true|false|yes|no|on|off|[-+]?\d{1,5}(\.\d+)?(e[-+]?\d+)?")


def without_secrets(config: Config, *, as_recipe: bool = False) -> Config:
    """Returns a copy with a placeholder for each literal that may be a secret, and references as written.

    Sections with `Trait.PINS_REFERENCES` keep the values of their references, unless the copy is `as_recipe`.
    """

    def public_text(path: KeyPath, text: str) -> str:
        reference, value = config.references.get(path, (None, None))
        is_pinned = not as_recipe and Trait.PINS_REFERENCES in Config.traits(str(path[0]))
        if reference and text == value and not is_pinned:
            return reference
        return PLACEHOLDER if _is_secret(path, text) else hide_url_credentials(text)

    return change_texts(config, public_text)


def has_secret_name(path: KeyPath) -> bool:
    """Whether an entry of a free-form mapping is named like a secret. No key of megarl's own takes one."""
    entry_names = path[4:] if path[0] == "tasks" else path[2:]
    is_named_so = any(is_secret_name(str(name)) for name in entry_names)
    return is_named_so and Trait.NO_SECRETS not in traits_of(key_of(path))


def hide_in_messages(config: Config) -> None:
    """Keeps the config's secrets out of this process's errors and warnings."""
    remember_secrets(text for path, text in texts_in(config).items() if _is_secret(path, text))


def refuse_placeholders(config: Config, under: str = "") -> None:
    """Raises an InputError if a key that starts with `under` holds a placeholder instead of its secret."""
    keys = dict.fromkeys(key_of(path) for path, text in texts_in(config).items() if PLACEHOLDER in text)
    if missing := [key for key in keys if key.startswith(under)]:
        raise InputError(
            f"{', '.join(missing)}: may hold a secret, so the run stored {PLACEHOLDER} in its place. Give it "
            f"again, as {missing[0]}=VALUE or as '{missing[0]}=${{oc.env:NAME}}', which can be stored"
        )


def _is_secret(path: KeyPath, text: str) -> bool:
    if not text or variable_of(text) or not has_secret_name(path):
        return False
    return not (path[1] == "env" and _NUMBER_OR_BOOL.fullmatch(text))
