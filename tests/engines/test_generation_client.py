"""Replies that a real engine gives too rarely to provoke, played back from a script."""

import asyncio
import base64
import os
import resource
from collections import defaultdict
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress

import numpy as np
import psutil
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server

from megarl.engines.generation_client import EngineClient, SamplingParams
from megarl.errors import RunError


def reply(ids, version="1", experts=None, **finish):
    meta = {
        "finish_reason": finish,
        "output_token_logprobs": [[-token / 10, token, None] for token in ids],
        "weight_version": version,
        "weight_versions": [{"version": version}],
    }
    if experts:
        meta["routed_experts"] = base64.b64encode(np.array(experts, np.int32).tobytes()).decode()
    return {"output_ids": ids, "meta_info": meta}


@asynccontextmanager
async def scripted_engine(script, requests, speculates=False):
    """Its token 0 is "a", 1 is "b", and so on."""

    async def handle(request):
        body = await request.json()
        requests.append((body["input_ids"], body["sampling_params"]["max_new_tokens"]))
        answer = script[min(len(requests), len(script)) - 1]
        return web.json_response(answer) if answer else web.Response(status=503, text="busy")

    async def detokenize(request):
        rows = (await request.json())["tokens"]
        return web.json_response({"text": ["".join(chr(ord("a") + token) for token in row) for row in rows]})

    app = web.Application()
    app.add_routes([web.post("/generate", handle), web.post("/v1/detokenize", detokenize)])
    async with Server(app, host="127.0.0.1") as server:
        client = EngineClient(
            f"http://127.0.0.1:{server.port}", "key", retry_seconds=0, speculates=speculates
        )
        try:
            yield client
        finally:
            await client.close()


def generate(script, stop=(), cap=3, experts=False):
    requests = []

    async def run():
        async with scripted_engine(script, requests) as client:
            return await client.generate(SamplingParams(1.0, 1.0, list(stop), experts), [1], cap)

    return asyncio.run(run()), requests


def test_an_abort_is_continued_and_is_not_a_truncation():
    completion, requests = generate(
        [reply([5, 9], type="abort"), None, reply([6, 7], "2", type="stop", matched=7)]
    )
    assert requests == [([1], 3), ([1, 5], 2), ([1, 5], 2)]
    assert (completion.token_ids, completion.logprobs) == ([5, 6, 7], [-0.5, -0.6, -0.7])
    assert (completion.truncated, completion.stop_string, completion.weight_version) == (False, None, 1)


def test_a_response_does_not_continue_past_an_eos_that_came_with_an_abort():
    completion, requests = generate([reply([5, 2], type="abort"), reply([2], type="stop", matched=2)])
    assert requests == [([1], 3), ([1, 5], 2)]
    assert (completion.token_ids, completion.logprobs) == ([5, 2], [-0.5, -0.2])


def test_with_stop_strings_a_response_survives_any_number_of_aborts():
    script = [reply([token, 9], type="abort") for token in range(6)]
    completion, _ = generate([*script, reply([23], type="stop", matched="x")], stop=["x"], cap=9)
    assert (completion.token_ids, completion.stop_string) == ([0, 1, 2, 3, 4, 5, 23], "x")


@pytest.mark.parametrize("ending", ["abort", "length", "stop"])
def test_a_stop_string_that_spans_aborts_ends_the_response(ending):
    script = [reply([5, 0, 9], type="abort"), reply([1, 9], type="abort"), reply([2, 3, 4], type=ending)]
    completion, _ = generate(script, stop=["zz", "abcd"], cap=6)
    assert (completion.token_ids, len(completion.logprobs)) == ([5, 0, 1, 2, 3], 5)
    assert (completion.stop_string, completion.truncated) == ("abcd", False)


def generate_with_drafts(script, stop=(), cap=9):
    """Token 2 is the EOS, and each reply's last verification yields up to four tokens."""
    for each in script:
        each["meta_info"]["spec_correct_drafts_histogram"] = [0, 0, 0, 1]

    async def run():
        async with scripted_engine(script, [], speculates=True) as client:
            return await client.generate(SamplingParams(1.0, 1.0, list(stop), stop_token_ids=[2]), [1], cap)

    completion = asyncio.run(run())
    assert completion.logprobs == [-token / 10 for token in completion.token_ids]
    return completion.token_ids, completion.stop_string, completion.truncated


@pytest.mark.parametrize(
    ("aborted", "cap", "expected"),
    [
        ([5, 6, 7], 9, ([5, 6, 7, 8, 2], None, False)),  # dropping the 7 would bias the sample
        ([5, 2, 6, 7], 9, ([5, 2], None, False)),
        ([5, 5, 5, 0, 1, 6, 2], 9, ([5, 5, 5, 0, 1], "ab", False)),
        ([5, 6, 7, 2], 3, ([5, 6, 7], None, True)),
        ([5, 6, 2, 7], 3, ([5, 6, 2], None, False)),
    ],
)
def test_drafts_that_came_with_an_abort_end_a_response_as_single_tokens_would(aborted, cap, expected):
    script = [reply(aborted, type="abort"), reply([8, 2], type="stop", matched=2)]
    assert generate_with_drafts(script, ["ab"], cap) == expected


def test_a_request_may_queue_through_many_syncs_but_is_not_aborted_for_ever():
    queued = [reply([], str(version), type="abort") for version in range(8)]
    completion, _ = generate([*queued, reply([2], "8", type="stop", matched=2)])
    assert (completion.token_ids, completion.weight_version) == ([2], 8)
    with pytest.raises(RunError, match=r"4 times, last with .*abort"):
        generate(queued[:1])


def test_an_invalid_token_or_log_prob_is_sampled_again_and_then_reported():
    invalid, not_finite = reply([5, 2], type="stop", matched="NaN happened"), reply([5, 2], type="stop")
    not_finite["meta_info"]["output_token_logprobs"][0][0] = None
    for broken, message in ((invalid, "NaN happened"), (not_finite, "not finite")):
        assert generate([broken, reply([6, 2], type="stop", matched=2)])[0].token_ids == [6, 2]
        with pytest.raises(RunError, match=f"4 times, last with .*{message}"):
            generate([broken])


def test_each_token_keeps_the_experts_that_it_was_sampled_with():
    script = [
        reply([5, 6, 9], type="abort", experts=[[1, 2]] * 3),
        reply([7, 9], type="abort"),  # as for a request that is waiting in the queue
        reply([8, 2], "2", type="stop", experts=[[3, 4]] * 5),
    ]
    completion, _ = generate(script, cap=9, experts=True)
    assert completion.token_ids == [5, 6, 7, 8, 2]
    assert completion.routed_experts.tolist() == [[1, 2], [1, 2], [-1, -1], [3, 4], [3, 4]]


@pytest.mark.parametrize("experts", [None, [[0, 0]] * 2])
def test_an_engine_that_records_no_experts_is_reported(experts):
    with pytest.raises(RunError, match="records no experts"):
        generate([reply([5, 2], type="stop", experts=experts)], experts=True)


@contextmanager
def open_file_limit(limit):
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)


def test_running_out_of_files_is_reported_instead_of_retried_for_ever():
    async def run():
        async with scripted_engine([reply([2], type="stop")], []) as client:
            with open_file_limit(psutil.Process().num_fds() + 50), ExitStack() as files:
                with suppress(OSError):
                    while True:
                        files.callback(os.close, os.open(os.devnull, os.O_RDONLY))
                await asyncio.wait_for(client.generate(SamplingParams(1.0, 1.0, []), [1], 3), 60)

    with pytest.raises(RunError, match="too many open files"):
        asyncio.run(run())


@pytest.mark.parametrize(("dp_ranks", "expected"), [(1, [None] * 4), (3, [0, 1, 2, 1])])
def test_a_group_stays_on_the_dp_rank_that_was_least_busy(dp_ranks, expected):
    """Group 0 is still sampling when group 3 starts, and the groups between have finished."""
    ranks_of_group, last_has_finished = defaultdict(list), asyncio.Event()

    async def handle(request):
        body = await request.json()
        [group] = body["input_ids"]
        ranks_of_group[group].append(body["routed_dp_rank"])
        if group == 0:
            await last_has_finished.wait()
        return web.json_response(reply([5], type="stop", matched=5))

    async def run():
        app = web.Application()
        app.add_routes([web.post("/generate", handle)])
        async with Server(app, host="127.0.0.1") as server:
            client = EngineClient(f"http://127.0.0.1:{server.port}", "key")
            client.connect(client.urls, [dp_ranks], engine=0)

            def start(group):
                generate = client.for_group(SamplingParams(1.0, 1.0, []), 2)
                return asyncio.gather(generate([group], 3), generate([group], 3))

            first = start(0)
            for group in (1, 2, 3):
                await start(group)
            last_has_finished.set()
            await first
            await client.close()

    asyncio.run(run())
    assert ranks_of_group == {group: [rank] * 3 for group, rank in enumerate(expected)}  # with the prefill
