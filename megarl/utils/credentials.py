"""Recognises secrets, by their names or by their place in a URL, and hides them in messages."""

import functools
import os
import re
from collections.abc import Iterable

PLACEHOLDER = "<secret-not-stored>"

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
# A word may have a prefix, as PGPASSWORD and apikey do. The short ones count only as whole words.
_SECRET_WORD = re.compile(
    r".*(key|token|secret|password|passwd|passphrase|credential|authorization|cookie|signature|webhook)s?"
    r"|auth|bearer|creds|jwt|pass|pat|pwd|sig"
)
# After one of these, "token" is a piece of text and "key" a column: end_token, ANSWER_KEY.
_ORDINARY_BEFORE = re.compile(
    r"answer|begin|bos|end|eos|eot|image|input|label|mask|max|min|new|num|output|pad|per|prompt|response"
    r"|reward|score|sep|sort|special|start|stop|think|unk"
)
# A name with one of these endings only says where or what a secret is: api_key_env, TOKEN_FILE.
_ORDINARY_LAST = re.compile(r"dir|env|file|mode|name|path|type|var")

_USER_AND_PASSWORD = re.compile(
    r"(?<=://)[^\s/?#:\[]*:(?!\d+[/?#])\S*(?=@)"  # a password may hold any character; a port is not one
    r"|(?<=://)[^\s/?#]+(?=@)"
    r"|(?<!\S)[^\s/@]+(?=@[\w.-]*[A-Za-z.][\w.-]*:\d{2,5}\b)"  # an address without a scheme
)
_URL = re.compile(r"://\S+")
_PARAMETER = re.compile(r"(?<=[?&;#])([\w.-]+)=[^&;#'\"]+")
_SHORTEST_SECRET = 6  # hiding a shorter value would garble a message

_known_secrets: set[str] = set()


@functools.cache
def is_secret_name(name: str) -> bool:
    """Whether the name suggests a secret, in any style: accessToken, openai_key, X-Api-Key, PGPASSWORD."""
    words = [word.lower() for word in _WORD.findall(name)]
    if not words or _ORDINARY_LAST.fullmatch(words[-1]):
        return False
    return any(
        _SECRET_WORD.fullmatch(word)
        and not (_ORDINARY_BEFORE.fullmatch(before) and word.removesuffix("s") in ("token", "key"))
        for before, word in zip(["", *words], words, strict=False)
    )


def hide_url_credentials(text: str) -> str:
    """Hides each URL's user and password, and the values of its parameters that have a secret's name."""

    def hide_parameter(match: re.Match[str]) -> str:
        return f"{match[1]}={PLACEHOLDER}" if is_secret_name(match[1]) else match[0]

    if "@" in text:
        text = _USER_AND_PASSWORD.sub(PLACEHOLDER, text)
    return _URL.sub(lambda url: _PARAMETER.sub(hide_parameter, url[0]), text)


def remember_secrets(values: Iterable[str]) -> None:
    """From now on, `redact` hides these values in this process."""
    _known_secrets.update(values)


def redact(message: str) -> str:
    """Hides credentials in URLs, the remembered secrets, and the values of secret environment variables."""
    named = (value for name, value in os.environ.items() if is_secret_name(name))
    # Numbers and paths are not secrets, even in a variable with such a name as PWD.
    variables = {value for value in named if not value.isdigit() and not value.startswith("/")}
    for secret in sorted(_known_secrets | variables, key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            message = message.replace(secret, PLACEHOLDER)
    return hide_url_credentials(message)
