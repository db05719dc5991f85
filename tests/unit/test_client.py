"""Replies that a real engine gives too rarely to provoke, played back from a script."""

import asyncio

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server

from megarl.errors import RunError
from megarl.rollout.client import Client, Sampling


def reply(ids, version="1", **finish):
    meta = {
        "finish_reason": finish,
        "output_token_logprobs": [[-token / 10, token, None] for token in ids],
        "weight_versions": [{"version": version}],
    }
    return {"output_ids": ids, "meta_info": meta}


def generate(script, stop=()):
    requests = []

    async def handle(request):
        body = await request.json()
        requests.append((body["input_ids"], body["sampling_params"]["max_new_tokens"]))
        answer = script[min(len(requests), len(script)) - 1]
        return web.json_response(answer) if answer else web.Response(status=503, text="busy")

    async def run():
        app = web.Application()
        app.router.add_post("/generate", handle)
        async with Server(app, host="127.0.0.1") as server:
            client = Client(f"http://127.0.0.1:{server.port}", "key", retry_seconds=0)
            try:
                return await client.generate(Sampling(1.0, 1.0, list(stop)), [1], 3)
            finally:
                await client.close()

    return asyncio.run(run()), requests


def test_an_abort_is_continued_and_is_not_a_truncation():
    completion, requests = generate(
        [reply([5, 9], type="abort"), None, reply([6, 7], "2", type="stop", matched=7)]
    )
    assert requests == [([1], 3), ([1, 5], 2), ([1, 5], 2)]
    assert (completion.token_ids, completion.logprobs) == ([5, 6, 7], [-0.5, -0.6, -0.7])
    assert (completion.truncated, completion.stop_string, completion.weight_version) == (False, None, 1)


def test_a_response_never_goes_on_past_an_end_that_an_abort_hid():
    completion, requests = generate([reply([5, 2], type="abort"), reply([2], type="stop", matched=2)])
    assert requests == [([1], 3), ([1, 5], 2)]
    assert (completion.token_ids, completion.logprobs) == ([5, 2], [-0.5, -0.2])


def test_with_stop_strings_an_abort_starts_over():
    completion, _ = generate([reply([5], type="abort"), reply([6], type="stop", matched="x")], stop=["x"])
    assert (completion.token_ids, completion.stop_string) == ([6], "x")


def test_an_invalid_token_is_sampled_again_and_then_reported():
    broken = reply([5, 2], type="stop", matched="NaN happened")
    assert generate([broken, reply([6, 2], type="stop", matched=2)])[0].token_ids == [6, 2]
    with pytest.raises(RunError, match=r"4 times, last with .*NaN happened"):
        generate([broken])
