"""The asynchronous client through which a rollout worker samples from its engine.

It retries failed requests and continues aborted ones, so its callers see only finished completions.
"""

import asyncio
import errno
import logging
import resource
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import aiohttp
import orjson

from megarl.engines.completion import Completion, CompletionBuilder, Generate
from megarl.errors import RunError
from megarl.utils.credentials import redact

log = logging.getLogger(__name__)

_MAX_ATTEMPTS = 4  # failures in a row, without a new token between them
_MAX_CONNECTIONS = 16384  # each takes a port, of which Linux hands out 28,000
_KEEP_ALIVE_SECONDS = 2  # below the 5 s after which SGLang closes an idle connection


@dataclass(frozen=True)
class SamplingParams:
    temperature: float
    top_p: float
    stop: list[str]
    routed_experts: bool = False
    top_k: int | None = None
    stop_token_ids: Sequence[int] = ()  # besides those that the model's folder lists
    dp_rank: int | None = None  # under DP attention, the rank that is to serve the request


class _RetryableError(Exception):
    """A request failed in a way that a retry may fix."""


class EngineClient:
    def __init__(self, url: str, key: str, retry_seconds: float = 0.5, adapter: str | None = None) -> None:
        self.url = url
        self._retry_seconds = retry_seconds
        self._adapter = adapter
        self.dp_ranks = 1  # the engine's `attn_dp_size`
        self._requests_in_flight = Counter[int]()  # by DP rank
        self._groups_assigned = Counter[int]()  # by DP rank
        self._unreachable = False
        # Requests wait here for a connection rather than use up the files that the graders need too.
        files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        connector = aiohttp.TCPConnector(
            limit=min(files // 2, _MAX_CONNECTIONS), keepalive_timeout=_KEEP_ALIVE_SECONDS
        )
        # No time limit: the engine queues requests, and the controller keeps the deadline.
        self._session = aiohttp.ClientSession(
            connector=connector, timeout=aiohttp.ClientTimeout(), headers={"Authorization": f"Bearer {key}"}
        )

    async def close(self) -> None:
        await self._session.close()

    def for_group(self, sampling: SamplingParams, samples: int) -> Generate:
        """Returns the function with which the samples of one group generate.

        It has the engine prefill the prompt once before their requests go out. Otherwise they would arrive in
        one batch, and each would compute the prompt for itself. Under DP attention each rank has a KV cache
        of its own, so all of a group's requests go to the same rank.
        """
        prefill: asyncio.Task[None] | None = None
        rank: int | None = None

        async def generate(input_ids: list[int], max_tokens: int, stop: Sequence[str] = ()) -> Completion:
            nonlocal prefill, rank
            if rank is None:
                rank = self._assign_dp_rank()
            dp_rank = rank if self.dp_ranks > 1 else None  # else SGLang logs that it ignores it
            self._requests_in_flight[rank] += 1
            try:
                if samples > 1:
                    prefill = prefill or asyncio.create_task(self._prefill(input_ids, dp_rank))
                    await asyncio.shield(prefill)
                for_request = replace(sampling, stop=[*sampling.stop, *stop], dp_rank=dp_rank)
                return await self.generate(for_request, input_ids, max_tokens)
            finally:
                self._requests_in_flight[rank] -= 1

        return generate

    def _assign_dp_rank(self) -> int:
        """Returns the least busy DP rank. Ranks that are equally busy take turns."""
        rank = min(
            range(self.dp_ranks), key=lambda r: (self._requests_in_flight[r], self._groups_assigned[r])
        )
        self._groups_assigned[rank] += 1
        return rank

    async def generate(self, sampling: SamplingParams, input_ids: list[int], max_tokens: int) -> Completion:
        """Samples one completion. An aborted request continues from its tokens; a failed one is retried."""
        response = CompletionBuilder(len(input_ids))
        failures = 0
        version = None
        while True:
            await asyncio.sleep(self._retry_seconds * failures)
            try:
                reply = await self._sample(
                    sampling, input_ids + response.tokens, max_tokens - len(response.tokens)
                )
                new, finish = reply["output_ids"], reply["meta_info"]["finish_reason"]
                previous, version = version, reply["meta_info"].get("weight_version")
                if not new and finish["type"] == "abort":
                    # A request that is still queued is aborted once by each sync, which is no failure.
                    if previous in (None, version):
                        raise _RetryableError(finish)
                    continue
                hidden_stop = await self._find_stop_across_parts(response.tokens, new, sampling.stop)
            except _RetryableError as error:
                failures += 1
                if failures == _MAX_ATTEMPTS:
                    raise RunError(
                        f"the engine at {self.url} failed a request {_MAX_ATTEMPTS} times, last with {error}"
                    ) from None
                continue
            if hidden_stop:
                count, stop_string = hidden_stop
                response.extend(reply, count)
                return self._checked_for_experts(
                    response.finish(truncated=False, stop_string=stop_string), sampling
                )
            if finish["type"] != "abort":
                break
            # The last token is dropped, because the engine has not checked whether it ends the response.
            response.extend(reply, len(new) - 1)
            failures = 0
        response.extend(reply, len(new))
        truncated = finish["type"] == "length"
        if truncated and len(response.tokens) < max_tokens:
            raise RunError(
                f"the engine at {self.url} cut a response at {len(response.tokens)} of {max_tokens} tokens, "
                "because its context or KV cache is full; "
                "lower rollout.max_new_tokens or data.max_prompt_tokens"
            )
        matched = finish["matched"] if isinstance(finish.get("matched"), str) else None
        return self._checked_for_experts(response.finish(truncated=truncated, stop_string=matched), sampling)

    def _checked_for_experts(self, completion: Completion, sampling: SamplingParams) -> Completion:
        experts = completion.routed_experts
        if sampling.routed_experts and (experts is None or not (experts > 0).any()):
            raise RunError(
                f"actor.replay_experts: the engine at {self.url} records no experts. It needs "
                "enable_return_routed_experts, and a moe_runner_backend that records them, such as triton"
            )
        return completion

    async def _find_stop_across_parts(
        self, old: list[int], new: list[int], stops: list[str]
    ) -> tuple[int, str] | None:
        """Finds a stop string that begins in the `old` tokens, before an abort, and ends in the `new` ones.

        The engine misses such a string, since it looks only at what it samples in one request. Returns how
        many of the new tokens complete the string, and the string; or None.
        """
        if not (old and new and stops):
            return None
        longest_stop = max(len(stop.encode()) for stop in stops)  # a token has at least one byte
        windows = [old[-longest_stop:] + new[:count] for count in range(1, min(longest_stop, len(new)) + 1)]
        reply = await self._post("v1/detokenize", {"tokens": windows, "skip_special_tokens": False})
        for count, text in enumerate(reply["text"], 1):
            for stop in stops:
                if stop in text:
                    return count, stop
        return None

    async def _prefill(self, input_ids: list[int], dp_rank: int | None) -> None:
        body = {
            "input_ids": input_ids,
            "sampling_params": {"max_new_tokens": 0},
            "lora_path": self._adapter,
            "routed_dp_rank": dp_rank,
        }
        with suppress(aiohttp.ClientError):  # the samples' own requests will report it
            async with self._session.post(f"{self.url}/generate", json=body) as reply:
                await reply.read()

    async def _sample(self, sampling: SamplingParams, input_ids: list[int], max_tokens: int) -> Any:
        # No seed: with one, a group's samples would all be the same.
        parameters = {
            "max_new_tokens": max_tokens,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k or -1,
            "stop": sampling.stop,
            "stop_token_ids": sampling.stop_token_ids,
        }
        body = {
            "input_ids": input_ids,
            "sampling_params": parameters,
            "return_logprob": True,
            "return_routed_experts": sampling.routed_experts,
            "lora_path": self._adapter,
            "routed_dp_rank": sampling.dp_rank,
        }
        reply = await self._post("generate", body)
        meta = reply["meta_info"]
        if meta["finish_reason"].get("matched") == "NaN happened":
            raise _RetryableError(meta["finish_reason"])
        # A GPU's sampler picks a valid token from NaN, and JSON carries its log-prob as null.
        if any(entry[0] is None for entry in meta.get("output_token_logprobs", ())):
            raise _RetryableError("log-probs that are not finite")
        return reply

    async def _post(self, path: str, body: dict[str, Any]) -> Any:
        """Posts a request. If the engine is gone, waits until the controller sets a new `url` or stops."""
        while True:
            try:
                async with self._session.post(f"{self.url}/{path}", json=body) as reply:
                    self._unreachable = False
                    if not reply.ok:
                        raise _RetryableError(f"status {reply.status}: {(await reply.text())[:500]}")
                    return orjson.loads(await reply.read())
            except (aiohttp.ClientConnectionError, aiohttp.ClientPayloadError) as error:
                if isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE):
                    raise _RetryableError(
                        "too many open files in the rollout worker; raise `ulimit -Hn`"
                    ) from None
                if not self._unreachable:
                    log.warning("waiting for the engine at %s", redact(f"{self.url}: {error}"))
                self._unreachable = True
                await asyncio.sleep(4 * self._retry_seconds)
            except (aiohttp.ClientError, orjson.JSONDecodeError) as error:
                raise _RetryableError(f"{type(error).__name__}: {error}") from None
