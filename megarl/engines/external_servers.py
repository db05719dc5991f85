"""Checks of the servers in `rollout.urls`, which the user has launched and which outlive a run."""

import ipaddress
import json
import logging
import socket
from collections.abc import Sequence
from typing import Any
from urllib.parse import urlsplit

import psutil

from megarl.config import Config
from megarl.engines.delta_support import obstacle_in_server
from megarl.engines.engine_checks import replay_problem_of_server
from megarl.engines.served_model import ServedModel
from megarl.engines.speculation import speculation_problem_of_server
from megarl.errors import InputError

log = logging.getLogger(__name__)

# The weight version that a server is left with if a run stops in the middle of a sync.
INCOMPLETE_VERSION = "incomplete"


def full_url(url: str) -> str:
    return (url if "://" in url else f"http://{url}").rstrip("/")


def check_can_reach_actor(urls: Sequence[str], run_address: str) -> None:
    """Refuses servers on other hosts if the run listens on loopback. For a sync they connect to the actor."""
    if not urls or not ipaddress.ip_address(run_address).is_loopback:
        return
    local = {entry.address for entries in psutil.net_if_addrs().values() for entry in entries}
    for url in urls:
        try:
            found = {str(info[4][0]) for info in socket.getaddrinfo(urlsplit(full_url(url)).hostname, None)}
        except (OSError, ValueError) as error:
            raise InputError(f"rollout.urls: cannot find the host of {url}: {error}") from None
        if not any(address in local or ipaddress.ip_address(address).is_loopback for address in found):
            raise InputError(
                f"rollout.urls: {url} is on another host, and cannot fetch weights from a run that listens "
                "on loopback alone; start the run under `megarl-node head`, with cluster.address=auto"
            )


def check_weights_complete(url: str, model_info: dict[str, Any]) -> None:
    if model_info["weight_version"] == INCOMPLETE_VERSION:
        raise InputError(
            f"rollout.urls: the engine at {url} holds a mix of two steps' weights, because a run stopped "
            "in the middle of a weight sync; resume that run, or restart the engine"
        )


def check_speculation(url: str, server_info: dict[str, Any], config: Config) -> None:
    if config.rollout.speculation == "mtp" and (problem := speculation_problem_of_server(server_info)):
        raise InputError(f"rollout.speculation: the engine at {url} cannot be used: {problem}")


def check_can_train(url: str, server_info: dict[str, Any], model: ServedModel) -> None:
    """Refuses a server that was started with options under which this run cannot train."""
    if server_info["dp_size"] > 1 or server_info["pp_size"] > 1:
        raise InputError(f"rollout.urls: the engine at {url} must have a dp_size and a pp_size of 1")
    if model.hf_config["model_type"] == "gemma4":
        raise InputError(
            "rollout.urls: a weight sync does not reach all of SGLang's own Gemma 4; "
            "let megarl launch the engines"
        )
    if model.config.actor.replay_experts:
        if not server_info["enable_return_routed_experts"]:
            raise InputError(
                f"actor.replay_experts: the engine at {url} needs --enable-return-routed-experts"
            )
        if problem := replay_problem_of_server(server_info):
            raise InputError(f"rollout.urls: the engine at {url} cannot be used for training: {problem}")
    needed = model.changed_fields()
    given = json.loads(server_info["json_model_override_args"])
    if any(name not in given or given[name] != value for name, value in needed.items()):
        flag = f"--json-model-override-args '{json.dumps(needed)}'"
        raise InputError(f"rollout.urls: to hold the actor's model, the engine at {url} needs {flag}")


def usable_sync_mode(mode: str, url: str, server_info: dict[str, Any]) -> str:
    """Returns `mode`, or `full` in place of `auto` if the server cannot take deltas."""
    obstacle = None if mode == "full" else obstacle_in_server(server_info)
    if obstacle is None:
        return mode
    if mode == "delta":
        raise InputError(f"rollout.sync: the engine at {url} cannot take a delta: {obstacle}")
    log.info("every sync sends all weights, because the engine at %s cannot take a delta: %s", url, obstacle)
    return "full"
