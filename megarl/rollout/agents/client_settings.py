"""Points the API clients in an agent's process at its episode's endpoint, and away from any provider."""

import contextlib
import gc
import os
import sys
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

# An agent is imported once, before there is any episode. It finds this key then.
IMPORT_KEY = "sk-megarl-read-on-import"
NO_ENDPOINT = "http://127.0.0.1:0/v1"  # for an import that only checks the agent; nothing can listen there

_CLIENT_CLASSES = {"openai": ("OpenAI", "AsyncOpenAI"), "anthropic": ("Anthropic", "AsyncAnthropic")}


def set_endpoint_variables(base_url: str, api_key: str) -> None:
    """Replaces the variables from which OpenAI's and Anthropic's clients, LangChain and LiteLLM read them."""
    root = base_url.removesuffix("/v1")  # Anthropic's clients add it themselves
    os.environ.update(
        dict.fromkeys(("OPENAI_BASE_URL", "OPENAI_API_BASE"), base_url)
        | dict.fromkeys(("ANTHROPIC_BASE_URL", "ANTHROPIC_API_BASE", "ANTHROPIC_API_URL"), root)
        | dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY"), api_key)
        | {"OPENAI_API_TYPE": "openai"}  # and not Azure
    )
    for name in ("ANTHROPIC_AUTH_TOKEN", "ANTHROPIC_CUSTOM_HEADERS"):  # they could take the key's place
        os.environ.pop(name, None)


def set_common_variables(base_url: str) -> None:
    """Sets what every agent needs, even one that configures its clients itself."""
    os.environ.setdefault("OPENAI_AGENTS_DISABLE_TRACING", "1")  # or each episode would be sent to OpenAI
    # A cluster's `http_proxy` cannot reach the endpoint.
    host = str(urlsplit(base_url).hostname)
    exempt = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
    if host not in exempt.split(",") and exempt != "*":
        os.environ["no_proxy"] = os.environ["NO_PROXY"] = f"{exempt},{host}".lstrip(",")


@contextlib.contextmanager
def endpoint_for_import(base_url: str) -> Iterator[None]:
    """Sets all these variables while the agent is imported. What that import sets itself is kept."""
    before = dict(os.environ)
    set_common_variables(base_url)
    set_endpoint_variables(base_url, IMPORT_KEY)
    during = dict(os.environ)
    try:
        yield
    finally:
        for name in {*before, *during}:
            if os.environ.get(name) == during.get(name):
                if name in before:
                    os.environ[name] = before[name]
                else:
                    del os.environ[name]


class SharedClients:
    """The clients that outlive an episode, because the agent built them on import or has cached them.

    A client reads its key only once, but each episode has a new one.
    """

    def __init__(self) -> None:
        self._key = IMPORT_KEY
        self._imported = _find_clients(IMPORT_KEY)

    def change_key(self, key: str) -> None:
        # The fork server has frozen all that was imported, so this search sees only the few newer objects.
        for client in self._imported + _find_clients(self._key):
            client.api_key = key
        self._key = key


def _find_clients(key: str) -> list[Any]:
    classes = tuple(
        getattr(sys.modules[module], name)
        for module, names in _CLIENT_CLASSES.items()
        for name in names
        if hasattr(sys.modules.get(module), name)
    )
    # `isinstance` would make lazy proxies load what they stand for.
    clients = (each for each in gc.get_objects() if issubclass(type(each), classes))
    return [client for client in clients if getattr(client, "api_key", None) == key]
