"""The asynchronous client through which a rollout worker samples from the engines.

It retries failed requests and continues aborted ones, so its callers see only finished completions. That is
also how a response moves: its request is aborted, and it continues in the cache that the router then names.
"""

import asyncio
import errno
import functools
import logging
import resource
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import aiohttp
import orjson

from megarl.engines.cache_load import CacheId, CacheLoad, LoadReport, Move, cache_ids
from megarl.engines.completion import Completion, CompletionBuilder, Generate
from megarl.engines.endings import EndingFinder
from megarl.engines.images import ImageSpan, image_data
from megarl.engines.router import RoutedResponse, Router
from megarl.errors import RunError
from megarl.utils.credentials import redact

log = logging.getLogger(__name__)

_MAX_ATTEMPTS = 4  # failures in a row, without a new token between them
_MAX_CONNECTIONS = 16384  # each takes a port, of which Linux hands out 28,000
_KEEP_ALIVE_SECONDS = 2  # below the 5 s after which SGLang closes an idle connection
_CONTROL_TIMEOUT = aiohttp.ClientTimeout(total=2)  # for a load or a move, which are worthless when late


@dataclass(frozen=True)
class SamplingParams:
    temperature: float
    top_p: float
    stop: list[str]
    routed_experts: bool = False
    top_k: int | None = None
    stop_token_ids: Sequence[int] = ()  # the engine also stops at those that the model's folder lists


class _RetryableError(Exception):
    """A request failed in a way that a retry may fix."""


class EngineClient:
    """Until `connect` is called, it knows only the engine at `url`."""

    def __init__(
        self,
        url: str,
        key: str,
        retry_seconds: float = 0.5,
        adapter: str | None = None,
        speculates: bool = False,
    ) -> None:
        """If the engines speculate, a request's `stop_token_ids` must include the model's own."""
        self._speculates = speculates
        self._retry_seconds = retry_seconds
        self._adapter = adapter
        self.retractions = 0  # of the requests that have returned
        self.moves = 0
        self.verifications = 0
        self.accepted_drafts = 0
        self._unreachable: set[int] = set()  # the engines that the log has been told of
        self.connect([url], dp_sizes=[1], engine=0)
        # Requests wait here for a connection rather than use up the files that the graders need too.
        files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        connector = aiohttp.TCPConnector(
            limit=min(files // 2, _MAX_CONNECTIONS), keepalive_timeout=_KEEP_ALIVE_SECONDS
        )
        headers = {"Authorization": f"Bearer {key}"}
        # No time limit: the engine queues requests, and the controller keeps the deadline.
        self._session = aiohttp.ClientSession(
            connector=connector, timeout=aiohttp.ClientTimeout(), headers=headers
        )
        self._control_session = aiohttp.ClientSession(timeout=_CONTROL_TIMEOUT, headers=headers)

    def connect(self, urls: Sequence[str], dp_sizes: Sequence[int], engine: int) -> None:
        """Names all of the run's engines with their `attn_dp_size`, and which of them is the worker's own."""
        self.urls = list(urls)
        self._dp_sizes = dp_sizes
        self._engine = engine
        self._router = Router(engine, cache_ids(dp_sizes))

    async def close(self) -> None:
        await self._session.close()
        await self._control_session.close()

    def for_group(self, sampling: SamplingParams, samples: int) -> Generate:
        """Returns the function with which the samples of one group generate.

        If they stay in one cache, it has the engine prefill the prompt once before their requests go out.
        Otherwise they would arrive in one batch, and each would compute the prompt for itself.
        """
        prefill: asyncio.Task[None] | None = None
        home: CacheId | None = None

        async def generate(
            input_ids: list[int], max_tokens: int, stop: Sequence[str] = (), images: Sequence[ImageSpan] = ()
        ) -> Completion:
            nonlocal prefill, home
            home = home or self._router.choose_home()
            response = self._router.open(home, len(input_ids), max_tokens)
            completion = None
            try:
                if samples > 1 and not response.is_spread:
                    prefill = prefill or asyncio.create_task(self._prefill(input_ids, images, home))
                    await asyncio.shield(prefill)
                for_request = replace(sampling, stop=[*sampling.stop, *stop])
                completion = await self._complete(response, for_request, input_ids, images)
                return completion
            finally:
                self._router.close(response, len(completion.token_ids) if completion else None)

        return generate

    async def generate(self, sampling: SamplingParams, input_ids: list[int], max_tokens: int) -> Completion:
        """Samples one completion that belongs to no group."""
        return await self.for_group(sampling, samples=1)(input_ids, max_tokens)

    async def report_load(self) -> LoadReport:
        loads = []
        # An engine that does not answer is left out of the balancing. The controller checks its health.
        with suppress(aiohttp.ClientError, TimeoutError):
            url = f"{self.urls[self._engine]}/v1/loads?include=core"
            async with self._control_session.get(url, raise_for_status=True) as reply:
                loads = [CacheLoad.from_sglang(self._engine, load) for load in (await reply.json())["loads"]]
        return LoadReport(loads, self._router.count_movable())

    async def move(self, move: Move) -> None:
        """An abort that fails or comes too late does no harm: that response ends where it is."""

        async def abort(request_id: str) -> None:
            with suppress(aiohttp.ClientError, TimeoutError):
                url = f"{self.urls[move.source.engine]}/abort_request"
                async with self._control_session.post(url, json={"rid": request_id}) as reply:
                    await reply.read()

        moved = self._router.move(move)
        await asyncio.gather(*(abort(response.request_id) for response in moved if response.request_id))

    async def _complete(
        self,
        routed: RoutedResponse,
        sampling: SamplingParams,
        input_ids: list[int],
        images: Sequence[ImageSpan],
    ) -> Completion:
        """An aborted request continues from its tokens, and a failed one is retried."""
        response = CompletionBuilder(len(input_ids))
        max_tokens = routed.max_tokens
        failures = 0
        version = None
        while True:
            await asyncio.sleep(self._retry_seconds * failures)
            cache = routed.cache
            room = max_tokens - len(response.tokens)
            try:
                reply = await self._sample(routed, sampling, input_ids + response.tokens, images, room)
                new, finish = reply["output_ids"], reply["meta_info"]["finish_reason"]
                is_moving = finish["type"] == "abort" and routed.cache != cache
                self.moves += is_moving
                previous, version = version, reply["meta_info"].get("weight_version")
                if not new and finish["type"] == "abort":
                    # A request that is still queued is aborted once by each sync, which is no failure.
                    if previous in (None, version) and not is_moving:
                        raise _RetryableError(finish)
                    continue
                detokenize = functools.partial(self._detokenize, cache)
                finder = EndingFinder(sampling.stop, sampling.stop_token_ids, detokenize)
                if self._speculates:
                    ending = await finder.after_drafts(response.tokens, reply, room)
                else:
                    ending = await finder.across_parts(response.tokens, new)
            except _RetryableError as error:
                failures += 1
                if failures == _MAX_ATTEMPTS:
                    raise RunError(
                        f"{self._name(cache)} failed a request {_MAX_ATTEMPTS} times, last with {error}"
                    ) from None
                continue
            if ending:
                response.extend(reply, ending.tokens)
                completion = response.finish(truncated=ending.truncated, stop_string=ending.stop_string)
                return self._checked_for_experts(completion, sampling, cache)
            if finish["type"] != "abort":
                break
            # The last token is dropped, because the engine has not checked whether it ends the response.
            # After drafts it must stay: it often replaces a rejected one, which would get a second chance.
            response.extend(reply, len(new) if self._speculates else len(new) - 1)
            failures = 0
        response.extend(reply, len(new))
        truncated = finish["type"] == "length"
        if truncated and len(response.tokens) < max_tokens:
            raise RunError(
                f"{self._name(cache)} cut a response at {len(response.tokens)} of {max_tokens} tokens, "
                "because its context or KV cache is full; "
                "lower rollout.max_new_tokens or data.max_prompt_tokens"
            )
        matched = finish["matched"] if isinstance(finish.get("matched"), str) else None
        completion = response.finish(truncated=truncated, stop_string=matched)
        return self._checked_for_experts(completion, sampling, cache)

    def _name(self, cache: CacheId) -> str:
        return f"the engine at {self.urls[cache.engine]}"

    def _dp_rank(self, cache: CacheId) -> int | None:
        """None for an engine without DP attention, which would log that it ignores the rank."""
        return cache.dp_rank if self._dp_sizes[cache.engine] > 1 else None

    def _checked_for_experts(
        self, completion: Completion, sampling: SamplingParams, cache: CacheId
    ) -> Completion:
        experts = completion.routed_experts
        if sampling.routed_experts and (experts is None or not (experts > 0).any()):
            raise RunError(
                f"actor.replay_experts: {self._name(cache)} records no experts. It needs "
                "enable_return_routed_experts, and a moe_runner_backend that records them, such as triton"
            )
        return completion

    async def _detokenize(self, cache: CacheId, rows: list[list[int]]) -> list[str]:
        body = {"tokens": rows, "skip_special_tokens": False}
        return (await self._post(cache.engine, "v1/detokenize", body))["text"]

    async def _prefill(self, input_ids: list[int], images: Sequence[ImageSpan], cache: CacheId) -> None:
        body = {
            "input_ids": input_ids,
            "image_data": image_data(images),
            "sampling_params": {"max_new_tokens": 0},
            "lora_path": self._adapter,
            "routed_dp_rank": self._dp_rank(cache),
        }
        with suppress(aiohttp.ClientError):  # the samples' own requests will report it
            async with self._session.post(f"{self.urls[cache.engine]}/generate", json=body) as reply:
                await reply.read()

    async def _sample(
        self,
        routed: RoutedResponse,
        sampling: SamplingParams,
        input_ids: list[int],
        images: Sequence[ImageSpan],
        max_tokens: int,
    ) -> Any:
        # No seed: with one, a group's samples would all be the same.
        parameters = {
            "max_new_tokens": max_tokens,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k or -1,
            "stop": sampling.stop,
            "stop_token_ids": sampling.stop_token_ids,
        }
        routed.request_id = uuid.uuid4().hex
        body = {
            "rid": routed.request_id,
            "input_ids": input_ids,
            "image_data": image_data(images),
            "sampling_params": parameters,
            "return_logprob": True,
            "return_routed_experts": sampling.routed_experts,
            "lora_path": self._adapter,
            "routed_dp_rank": self._dp_rank(routed.cache),
        }
        reply = await self._post(routed.cache.engine, "generate", body)
        meta = reply["meta_info"]
        self.retractions += meta.get("num_retractions", 0)
        self.verifications += meta.get("spec_verify_ct", 0)
        self.accepted_drafts += meta.get("spec_num_correct_drafts", 0)
        if meta["finish_reason"].get("matched") == "NaN happened":
            raise _RetryableError(meta["finish_reason"])
        # A GPU's sampler picks a valid token from NaN, and JSON carries its log-prob as null.
        if any(entry[0] is None for entry in meta.get("output_token_logprobs", ())):
            raise _RetryableError("log-probs that are not finite")
        return reply

    async def _post(self, engine: int, path: str, body: dict[str, Any]) -> Any:
        """Posts a request. If the engine is gone, waits until the controller sets a new URL or stops."""
        while True:
            try:
                async with self._session.post(f"{self.urls[engine]}/{path}", json=body) as reply:
                    self._unreachable.discard(engine)
                    if not reply.ok:
                        raise _RetryableError(f"status {reply.status}: {(await reply.text())[:500]}")
                    return orjson.loads(await reply.read())
            except (aiohttp.ClientConnectionError, aiohttp.ClientPayloadError) as error:
                if isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE):
                    raise _RetryableError(
                        "too many open files in the rollout worker; raise `ulimit -Hn`"
                    ) from None
                if engine not in self._unreachable:
                    log.warning("waiting for the engine at %s", redact(f"{self.urls[engine]}: {error}"))
                self._unreachable.add(engine)
                await asyncio.sleep(4 * self._retry_seconds)
            except (aiohttp.ClientError, orjson.JSONDecodeError) as error:
                raise _RetryableError(f"{type(error).__name__}: {error}") from None
