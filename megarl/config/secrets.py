"""Keeps secrets out of the copies of a config that are stored or sent."""

import re

from megarl.config.schema import Config
from megarl.config.texts import change_texts, texts_in, within_task
from megarl.errors import InputError
from megarl.utils.credentials import PLACEHOLDER, hide_url_credentials, is_secret_name, remember_secrets
from megarl.utils.env_references import KeyPath, key_of, variable_of

# These mappings describe the model. Their names are full of "token" and "key", and an export needs them.
_OF_THE_MODEL = ("overrides", "dimensions", "megatron")
# A variable's value is always text. A long run of digits may still be a password.
_NUMBER_OR_BOOL = re.compile(r"(?i)true|false|yes|no|on|off|[-+]?\d{1,5}(\.\d+)?(e[-+]?\d+)?")
# A checkpoint records what the references of these sections stood for, so that a resume notices
# another model behind the same variable, and an export finds the model without it.
_PINNED_SECTIONS = ("model", "run", "algorithm", "teacher", "reference")


def without_secrets(config: Config, *, as_recipe: bool = False) -> Config:
    """A copy with a placeholder for each literal that may be a secret, and with references as written."""

    def public(place: KeyPath, text: str) -> str:
        reference, value = config.references.get(place, (None, None))
        if reference and text == value and (as_recipe or place[0] not in _PINNED_SECTIONS):
            return reference
        return PLACEHOLDER if _is_secret(place, text) else hide_url_credentials(text)

    return change_texts(config, public)


def has_secret_name(place: KeyPath) -> bool:
    """Only the names inside a free-form mapping count. None of megarl's own keys takes a secret."""
    place = within_task(place)
    return any(is_secret_name(str(name)) for name in place[2:]) and place[1] not in _OF_THE_MODEL


def hide_in_messages(config: Config) -> None:
    """Keeps the config's secrets out of this process's errors and warnings."""
    remember_secrets(text for place, text in texts_in(config).items() if _is_secret(place, text))


def refuse_placeholders(config: Config, under: str = "") -> None:
    """Of all keys, or of those that start with `under`."""
    keys = dict.fromkeys(key_of(place) for place, text in texts_in(config).items() if PLACEHOLDER in text)
    if missing := [key for key in keys if key.startswith(under)]:
        raise InputError(
            f"{', '.join(missing)}: may hold a secret, so the run stored {PLACEHOLDER} in its place. Give it "
            f"again, as {missing[0]}=VALUE or as '{missing[0]}=${{oc.env:NAME}}', which can be stored"
        )


def _is_secret(place: KeyPath, text: str) -> bool:
    if not text or variable_of(text) or not has_secret_name(place):
        return False
    return not (place[1] == "env" and _NUMBER_OR_BOOL.fullmatch(text))
