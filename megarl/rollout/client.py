"""Asks one SGLang server for completions, and lets only finished ones through."""

import asyncio
import base64
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import aiohttp
import numpy as np
import orjson

from megarl.errors import RunError
from megarl.rollout.completion import Completion, Generate

_ATTEMPTS = 4


@dataclass(frozen=True)
class Sampling:
    temperature: float
    top_p: float
    stop: list[str]
    routed_experts: bool = False


class Client:
    def __init__(self, url: str, key: str, retry_seconds: float = 0.5) -> None:
        self.url, self._retry_seconds = url, retry_seconds
        # No limits here: the engine queues requests, and the controller keeps the deadline.
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
        self._session = aiohttp.ClientSession(
            connector=connector, timeout=aiohttp.ClientTimeout(), headers={"Authorization": f"Bearer {key}"}
        )

    async def close(self) -> None:
        await self._session.close()

    def for_group(self, sampling: Sampling, samples: int) -> Generate:
        """Caches the prompt before the group's samples go out: in one batch, each would compute it."""
        cached: asyncio.Task[None] | None = None

        async def generate(input_ids: list[int], max_tokens: int) -> Completion:
            nonlocal cached
            if samples > 1:
                cached = cached or asyncio.create_task(self._prefill(input_ids))
                await asyncio.shield(cached)
            return await self.generate(sampling, input_ids, max_tokens)

        return generate

    async def generate(self, sampling: Sampling, input_ids: list[int], max_tokens: int) -> Completion:
        """An aborted response is continued from its tokens; a broken one is sampled again."""
        tokens: list[int] = []
        logprobs: list[float] = []
        versions: list[int] = []
        failures, problem = 0, ""
        while failures < _ATTEMPTS:
            await asyncio.sleep(self._retry_seconds * failures)
            try:
                reply = await self._post(sampling, input_ids + tokens, max_tokens - len(tokens))
            except (aiohttp.ClientConnectionError, aiohttp.ClientPayloadError):
                # The engine is gone. The controller replaces it and sets `url`, or ends the run.
                await asyncio.sleep(4 * self._retry_seconds)
                continue
            except (aiohttp.ClientError, orjson.JSONDecodeError) as error:
                failures, problem = failures + 1, f"{type(error).__name__}: {error}"
                continue
            meta, new = reply["meta_info"], reply["output_ids"]
            finish = meta["finish_reason"]
            aborted = finish["type"] == "abort"
            # The engine looks for stop strings only in what it samples, so one could hide across a seam.
            unusable = aborted and (not new or sampling.stop)
            if unusable or finish.get("matched") == "NaN happened":
                failures, problem = failures + 1, str(finish)
                continue
            if aborted:  # the engine has not checked the last token, which may be the one that ends it
                new = new[:-1]
            tokens += new
            logprobs += [entry[0] for entry in meta["output_token_logprobs"]][: len(new)]
            versions += [_number(span["version"]) for span in meta["weight_versions"]]
            if aborted:
                continue
            if finish["type"] == "length" and len(tokens) < max_tokens:
                raise RunError(
                    f"the engine at {self.url} cut a response at {len(tokens)} of {max_tokens} tokens, "
                    "for lack of room; lower rollout.max_new_tokens or data.max_prompt_tokens"
                )
            if None in logprobs:  # how JSON carries NaN
                raise RunError(f"the engine at {self.url} gave log-probs that are not finite")
            experts = None
            if sampling.routed_experts:
                flat = np.frombuffer(base64.b64decode(meta["routed_experts"]), np.int32)
                experts = flat.reshape(len(input_ids) + len(tokens) - 1, -1)
            stop_string = finish["matched"] if isinstance(finish.get("matched"), str) else None
            return Completion(
                tokens, logprobs, finish["type"] == "length", stop_string, min(versions), experts
            )
        raise RunError(f"the engine at {self.url} failed a request {_ATTEMPTS} times, last with {problem}")

    async def _prefill(self, input_ids: list[int]) -> None:
        body = {"input_ids": input_ids, "sampling_params": {"max_new_tokens": 0}}
        with suppress(aiohttp.ClientError):  # the samples' own requests will report it
            async with self._session.post(f"{self.url}/generate", json=body) as reply:
                await reply.read()

    async def _post(self, sampling: Sampling, input_ids: list[int], max_tokens: int) -> Any:
        # No seed: with one, a group's samples would all be the same.
        parameters = {
            "max_new_tokens": max_tokens,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "stop": sampling.stop,
        }
        body = {
            "input_ids": input_ids,
            "sampling_params": parameters,
            "return_logprob": True,
            "return_routed_experts": sampling.routed_experts,
        }
        async with self._session.post(f"{self.url}/generate", json=body) as reply:
            if not reply.ok:
                raise aiohttp.ClientError(f"status {reply.status}: {(await reply.text())[:500]}")
            return orjson.loads(await reply.read())


def _number(version: str) -> int:
    return int(version) if version.isdigit() else 0  # a server starts as "default"
