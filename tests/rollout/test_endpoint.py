"""The endpoint, as the `openai` client meets it. The engine is scripted; SGLang's parsers are real."""

import asyncio
import json
import random

import aiohttp
import openai
import pytest

from megarl.envs.calculator_agent import TOOLS
from megarl.errors import RunError
from megarl.rollout.agents import keep_alive, session
from tests.support.agent_endpoint import assistant, on_loop, user
from tests.support.scripted_model import as_sampled, tool_call_text
from tests.support.unruly import PNG, PNG_URL

CALL = tool_call_text("multiply", '{"b":5,"a":7.0}')


@pytest.mark.parametrize("stream", [False, True])
@on_loop
async def test_calls_and_reasoning_are_parsed_and_the_sampled_ids_train(server, stream):
    first = f"<think>ab</think>So:{CALL}{tool_call_text('multiply', '{}')}</s>"
    async with server.episode(first, "ab</s>") as episode:
        if stream:
            options = {"tools": TOOLS, "stream_options": {"include_usage": True}}
            async with episode.client.with_options().chat.completions.with_streaming_response.create(
                model="any", messages=[user("q")], stream=True, **options
            ) as response:
                state = openai.lib.streaming.chat.ChatCompletionStreamState()
                async for chunk in await response.parse():
                    state.handle_chunk(chunk)
            reply = state.current_completion_snapshot
        else:
            reply = await episode.ask(user("q"), tools=TOOLS)
        message = reply.choices[0].message
        opening = "<system>multiply</s><user>q</s><assistant>"
        assert (message.reasoning_content, message.content) == ("ab", "So:")
        assert [json.loads(c.function.arguments) for c in message.tool_calls] == [{"a": 7, "b": 5}, {}]
        assert reply.choices[0].finish_reason == "tool_calls" and len({c.id for c in message.tool_calls}) == 2
        usage = (len(episode.engine.requests[0][0]), len(as_sampled(first)))
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == usage

        # As a framework sends it back: spaced and ordered anew, renumbered, without its reasoning.
        calls = [
            {"id": str(i), "type": "function", "function": {"name": "multiply", "arguments": arguments}}
            for i, arguments in enumerate(['{\n "a": 7,\n "b": 5\n}', ""])
        ]
        results = [
            {"role": "tool", "tool_call_id": i, "content": [{"type": "text", "text": i}]} for i in "01"
        ]
        answer = await episode.say(user("q"), assistant(" So:\n", tool_calls=calls), *results, tools=TOOLS)
    assert answer.content == "ab" and answer.tool_calls is None
    assert episode.rows == [f"{opening}|«{first}»<tool>0</s><tool>1</s><assistant>«ab</s>»"]
    (row,) = episode.conversation.rows
    assert row.response_ids[: usage[1]] == as_sampled(first) and episode.engine.requests[1][0] == row.ids[:-3]


@on_loop
async def test_thinking_that_the_template_opens_is_parsed_as_reasoning(server):
    async with server.episode("hm</think>x</s>") as episode:
        message = await episode.say(user("q"), extra_body={"chat_template_kwargs": {"open_thinking": True}})
    assert (message.reasoning_content, message.content) == ("hm", "x")


@pytest.mark.parametrize(
    ("text", "options", "calls"),
    [
        (CALL + CALL, {"parallel_tool_calls": False}, 1),
        (CALL, {"tool_choice": "none"}, 0),
        (tool_call_text("multiply", "{oops"), {}, 0),
        (tool_call_text("multiply", "[1]"), {}, 0),
        (tool_call_text("divide", "{}"), {}, 0),
        pytest.param(tool_call_text("multiply", '{"a":' + "[" * 64 + "]" * 64 + "}"), {}, 0, id="too deep"),
    ],
)
@on_loop
async def test_broken_and_unwanted_calls_are_not_returned_as_calls(server, text, options, calls):
    async with server.episode(f"{text}</s>") as episode:
        message = await episode.say(user("q"), tools=TOOLS, **options)
        await episode.say(user("q"), message, user("r"), tools=TOOLS)
    assert len(message.tool_calls or ()) == calls and message.content == (None if calls else text)
    assert len(episode.rows) == 1


@on_loop
async def test_rewritten_and_branching_context_starts_rows_in_which_no_token_trains_twice(server):
    async with server.episode(
        "<think>t</think>ab</s>", "2</s>", "3</s>", "4</s>", "5</s>", "6</s>"
    ) as episode:
        await episode.say(user("q"))
        await episode.say(user("q"), assistant("ab"), user("left"))
        await episode.say(user("q"), assistant("ab"), user("right"))
        await episode.say(user("summary"), assistant("ab"), user("left"))
        await episode.say(user("q"), assistant("ab", reasoning_content="other"), user("left"))
        await episode.say(user("q"), assistant("ab"), user("left"), assistant("2"), user("on"))
    first = "<user>q</s><assistant>"
    assert episode.rows == [
        f"{first}|«<think>t</think>ab</s>»<user>left</s><assistant>«2</s>»<user>on</s><assistant>«6</s>»",
        f"{first}<think>t</think>ab</s>|<user>right</s><assistant>«3</s>»",
        "<user>summary</s><assistant>ab</s><user>left</s><assistant>|«4</s>»",
        f"{first}ab</s><user>left</s><assistant>|«5</s>»",
    ]


@pytest.mark.parametrize("seed", range(3))
@on_loop
async def test_in_any_tree_each_turn_trains_once_in_the_context_that_it_was_sampled_in(server, seed):
    rng = random.Random(seed)
    texts = [f"ab{number}</s>" for number in range(24)]
    async with server.episode(*texts, turns=24) as episode:
        histories = [[]]
        for _ in texts:
            history = [*rng.choice(histories)[rng.choice([0, 0, 0, 2]) :], user(rng.choice("xy"))]
            histories.append([*history, await episode.say(*history)])
    sampled = [(ids, as_sampled(text)) for (ids, _), text in zip(episode.engine.requests, texts, strict=True)]
    expected = sorted((*ids, *new[: i + 1]) for ids, new in sampled for i in range(len(new)))
    trained = sorted(
        tuple(row.ids[: len(row.prompt_ids) + i + 1])
        for row in episode.conversation.rows
        for i, trains in enumerate(row.response_mask)
        if trains
    )
    assert trained == expected and 1 < len(episode.rows) < 24


@on_loop
async def test_a_requests_own_limits_end_only_its_turn(server):
    async with server.episode("12345</s>", "6;7</s>", "8<eos2>", "9</s>") as episode:
        history = []
        reasons = []
        for options in ({"max_tokens": 2}, {"stop": ";"}, {}, {"max_completion_tokens": 900}):
            (choice,) = (await episode.ask(*history, user("q"), **options)).choices
            history += [user("q"), choice.message]
            reasons.append((choice.message.content, choice.finish_reason))
    assert reasons == [("12", "length"), ("6", "stop"), ("8", "stop"), ("9", "stop")]
    ask = "<user>q</s><assistant>"
    assert episode.rows == [f"{ask}|«12»</s>{ask}«6;»</s>{ask}«8<eos2>»{ask}«9</s>»"]
    assert not episode.conversation.truncated
    assert (episode.conversation.turns, episode.conversation.cut_turns) == (4, 1)


@pytest.mark.parametrize("seed", range(4))
@on_loop
async def test_the_turn_that_an_episode_ends_on_decides_whether_it_is_truncated(server, seed):
    """This holds however the history branches, and whichever requests are refused on the way."""
    rng = random.Random(seed)
    histories = [[]]
    cuts = []
    too_long = False
    async with server.episode("123</s>", turns=12) as episode:
        while len(cuts) < 12:
            history = [*rng.choice(histories), user("q")]
            if too_long := rng.random() < 0.25:
                with pytest.raises(openai.BadRequestError, match="maximum context length"):
                    await episode.say(*history, user("x" * rng.choice([5000, 2_000_000])))
            else:
                (choice,) = (await episode.ask(*history, max_tokens=rng.choice([2, 4]))).choices
                histories.append([*history, choice.message])
                cuts.append(choice.finish_reason == "length")
            conversation = episode.conversation
            assert conversation.truncated == (too_long or cuts[-1])
            assert (conversation.turns, conversation.cut_turns) == (len(cuts), sum(cuts[:-1]))
        for text in ("q", "x" * 2_000_000):  # the turn limit comes first, and changes nothing
            with pytest.raises(openai.BadRequestError, match="max_turns"):
                await episode.say(user(text))
            assert conversation.truncated == cuts[-1]


@pytest.mark.parametrize("limits", [(2, 9), (9, 2)])
@on_loop
async def test_an_episode_is_truncated_if_any_of_its_last_concurrent_turns_was_cut(server, limits):
    async with server.episode("123</s>") as episode:
        episode.engine.gate.clear()
        turns = []
        for limit in limits:
            turns.append(asyncio.create_task(episode.say(user("q"), max_tokens=limit)))
            await episode.engine.wait_for_requests(len(turns))
        episode.engine.gate.set()
        await asyncio.gather(*turns)
        assert episode.conversation.truncated and episode.conversation.cut_turns == 0
        await episode.say(user("choose"))
    assert not episode.conversation.truncated and episode.conversation.cut_turns == 1


@on_loop
async def test_all_rows_of_an_episode_share_its_token_budget(server):
    async with server.episode("12345</s>", cap=10) as episode:
        await episode.say(user("p"))
        assert not episode.conversation.truncated
        assert (await episode.say(user("q"))).content == "1234" and episode.conversation.truncated
        with pytest.raises(openai.BadRequestError, match="max_new_tokens") as refusal:
            await episode.say(user("r"))
    assert refusal.value.code == "context_length_exceeded" and episode.conversation.response_tokens == 10


@on_loop
async def test_an_agent_may_recover_from_a_context_that_is_too_long(server):
    async with server.episode("1</s>") as episode:
        await episode.say(user("q"))
        for messages in ([user("q"), assistant("1"), user("x" * 1000)], [user("x" * 300)]):
            with pytest.raises(openai.BadRequestError, match="maximum context length"):
                await episode.say(*messages)
            assert episode.conversation.truncated
        await episode.say(user("summary"))
    assert not episode.conversation.truncated and len(episode.rows) == 2


@on_loop
async def test_turns_run_concurrently_only_if_all_fit_into_the_budget(server):
    async with server.episode("1234567</s>", cap=10) as episode:
        episode.engine.gate.clear()
        turns = asyncio.gather(*(episode.say(user(text), max_tokens=4) for text in "pqr"))
        await episode.engine.wait_for_requests(2)
        await asyncio.sleep(0.05)
        assert len(episode.engine.requests) == 2
        episode.engine.gate.set()
        assert sorted(message.content for message in await turns) == ["12", "1234", "1234"]
    assert episode.conversation.truncated


@on_loop
async def test_reaching_the_turn_limit_does_not_truncate(server):
    async with server.episode("1</s>", turns=1) as episode:
        await episode.say(user("q"))
        with pytest.raises(openai.BadRequestError, match=r"rollout\.max_turns \(1\)"):
            await episode.say(user("q"))
    assert not episode.conversation.truncated


@on_loop
async def test_a_retry_does_not_train_twice_but_asking_again_does_sample_again(server, monkeypatch):
    monkeypatch.setattr(session, "_RETRY_WAIT_SECONDS", [0])
    async with server.episode("1</s>", "2</s>", "3</s>", "4</s>") as episode:
        first = await episode.ask(user("q"))
        assert await episode.ask(user("q"), extra_headers={"x-stainless-retry-count": "1"}) == first
        assert (await episode.say(user("q"))).content == "2"

        for text, again in (("r", "r"), ("s", "t")):  # the client hangs up, and then retries or moves on
            episode.engine.gate.clear()
            asking = asyncio.create_task(episode.say(user(text)))
            await episode.engine.wait_for_requests(len(episode.engine.requests) + 1)
            await episode.hang_up(asking)
            episode.engine.gate.set()
            await episode.say(user(again))
    said = zip("qqrt", "1234", strict=True)
    assert episode.rows == [f"<user>{asked}</s><assistant>|«{text}</s>»" for asked, text in said]


@on_loop
async def test_the_clients_own_retries_find_the_turn_under_way(server, monkeypatch):
    monkeypatch.setattr(
        keep_alive, "_MIN_INTERVAL_SECONDS", 60
    )  # as behind a proxy that holds keep-alives back
    async with server.episode("1</s>", "2</s>") as episode:
        episode.engine.gate.clear()
        asyncio.get_running_loop().call_later(0.3, episode.engine.gate.set)
        episode.client = episode.client.with_options(timeout=0.2, max_retries=8)
        assert (await episode.say(user("q"))).content == "1"
    assert len(episode.rows) == len(episode.engine.requests) == 1


@on_loop
async def test_a_turn_waits_for_its_retry_while_the_agent_asks_for_another(server, monkeypatch):
    monkeypatch.setattr(session, "_RETRY_WAIT_SECONDS", [60])
    async with server.episode("1</s>", "2</s>", "3</s>") as episode:
        episode.engine.gate.clear()
        asking = asyncio.create_task(episode.say(user("q"), max_tokens=9))
        await episode.engine.wait_for_requests(1)
        await episode.hang_up(asking)
        episode.engine.gate.set()
        assert (await episode.say(user("r"), max_tokens=9)).content == "2"
        assert (await episode.say(user("q"), max_tokens=9)).content == "1"
    assert len(episode.rows) == len(episode.engine.requests) == 2


@on_loop
async def test_a_turn_that_the_agent_gave_up_costs_no_turn_and_no_tokens(server, monkeypatch):
    monkeypatch.setattr(session, "_RETRY_WAIT_SECONDS", [0.1])
    monkeypatch.setattr(keep_alive, "_MAX_INTERVAL_SECONDS", 0.05)
    async with server.episode("123456789</s>", "1234567</s>", cap=8, turns=1) as episode:
        episode.engine.gate.clear()
        asking = asyncio.create_task(episode.say(user("q")))
        await episode.engine.wait_for_requests(1)
        queued = asyncio.create_task(episode.say(user("r")))
        await episode.hang_up(asking)
        episode.engine.gate.set()
        await queued
    assert episode.rows == ["<user>r</s><assistant>|«1234567</s>»"] and not episode.conversation.truncated


@on_loop
async def test_retries_of_a_slow_turn_do_not_count_as_too_many_requests(server, monkeypatch):
    monkeypatch.setattr(session, "_SPARE_REQUESTS", 0)
    async with server.episode("1</s>", turns=1) as episode:
        episode.engine.gate.clear()
        for _ in range(4):
            asking = asyncio.create_task(episode.say(user("q")))
            while episode.session.silent_seconds and not asking.done():
                await asyncio.sleep(0.005)
            await episode.hang_up(asking)
        episode.engine.gate.set()
        assert (await episode.say(user("q"))).content == "1"
    assert len(episode.engine.requests) == 1 and not episode.session.fatal_error.done()


@on_loop
async def test_a_turn_may_take_longer_than_the_client_waits_for_a_byte(server):
    async with server.episode("ab</s>") as episode:
        await episode.say(user("the client's imports take their time"))
        episode.client = episode.client.with_options(timeout=1, max_retries=0)
        episode.engine.gate.clear()
        turns = asyncio.gather(*(episode.read(user("q"), stream=on, max_tokens=9) for on in (False, True)))
        await asyncio.wait([turns], timeout=2.5)
        episode.engine.gate.set()
        assert await turns == ["ab", "ab"]
    assert len(episode.rows) == len(episode.engine.requests) == 3


@pytest.mark.parametrize(
    ("stream", "retries", "kind"),
    [(True, 2, openai.APIError), (False, 2, openai.APIStatusError), (False, 0, openai.APIConnectionError)],
)
@pytest.mark.parametrize("code", ["context_length_exceeded", "engine_error"])
@on_loop
async def test_an_error_after_the_first_byte_is_still_an_error(
    server, monkeypatch, stream, retries, kind, code
):
    """The second of two identical requests waits for the first, and must not get that one's reply."""
    monkeypatch.setattr(keep_alive, "_MAX_INTERVAL_SECONDS", 0.02)
    script = ["123</s>"] if code == "context_length_exceeded" else ["</s>", RunError("broken")]
    async with server.episode(*script, cap=4) as episode:
        has_begun = asyncio.Semaphore(0)

        async def note_headers(response):
            has_begun.release()

        async with openai.DefaultAsyncHttpxClient(event_hooks={"response": [note_headers]}) as http:
            episode.client = episode.client.with_options(max_retries=retries, http_client=http)
            episode.engine.gate.clear()
            turns = []
            for _ in range(2):
                turns.append(asyncio.create_task(episode.read(user("q"), stream=stream)))
                await has_begun.acquire()
            episode.engine.gate.set()
            first, error = await asyncio.gather(*turns, return_exceptions=True)
    assert first == script[0].removesuffix("</s>") and isinstance(error, kind)
    assert error.code == (code if retries else None)
    assert len(episode.rows) == 1 and len(episode.engine.requests) == len(script)


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"n": 0}, "n"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"logit_bias": {"5": 1}}, "logit_bias"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"max_tokns": 5}, "max_tokns"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"stop": ["x"] * 17}, "stop"),
        ({"stop": ""}, "stop.0"),
        ({"chat_template_kwargs": {"chat_template": "x"}}, "chat_template"),
        ({"tools": [{"type": "web_search"}]}, "tools"),
        ({"messages": []}, "messages"),
        ({"messages": [user(42)]}, "messages.0.content"),
        ({"messages": [user([{"type": "image_url", "image_url": {"url": "x"}}])]}, "messages.0.content"),
        ({"messages": [user([{"type": "image", "text": "", "url": "x"}])]}, "messages.0.content"),
        ({"messages": [user("q") | {"images": ["cat.png"]}]}, "messages.0.content"),
        ({"messages": [user(PNG_URL)]}, "messages.0.content"),
        ({"messages": [user(json.dumps({"type": "image", "data": PNG}))]}, "messages.0.content"),
        ({"messages": [user([{"type": "image_url", "image_url": {"url": PNG_URL * 20_000}}])]}, "messages"),
    ],
)
@on_loop
async def test_unsupported_parameters_are_refused(server, body, param):
    async with server.episode("1</s>") as episode:
        with pytest.raises(openai.BadRequestError, match=param) as refusal:
            await episode.say(user("q"), extra_body=body)
        assert (refusal.value.param, refusal.value.type) == (param, "invalid_request_error")
        await episode.say(user("q"), n=1, logprobs=False, user="me", tool_choice="auto", stop=None)
    assert len(episode.engine.requests) == 1


@on_loop
async def test_half_a_character_in_a_call_is_not_handed_out_and_is_refused_from_the_agent(server):
    async with server.episode(tool_call_text("multiply", '{"a":"\\ud83d"}') + "</s>") as episode:
        assert (await episode.say(user("q"), tools=TOOLS)).tool_calls is None
        function = {"name": "multiply", "arguments": '{"a": "\\ud83d"}'}
        with pytest.raises(openai.BadRequestError, match="half of a character"):
            await episode.say(assistant("", tool_calls=[{"function": function}]), user("again"), tools=TOOLS)
    assert not episode.session.fatal_error.done()


@pytest.mark.parametrize(
    "content",
    [
        b"{",
        b"[]",
        b'{"messages": [{"role": "user", "content": "\\ud800"}]}',
        b'{"messages": [{"role": "user"}], "tools": [{"name": "f", "x": %s}]}' % (b"[" * 9000 + b"]" * 9000),
        b'{"messages": [{"role": "user", "tool_calls": [{"function": {"name": "f", "arguments": %s}}]}]}'
        % (b'{"a":' * 900 + b"1" + b"}" * 900),
        b" " * 10**7,
    ],
    ids=["broken", "a list", "half a character", "deep", "too deep to copy", "10 MB"],
)
@on_loop
async def test_a_bad_body_is_refused(server, content):
    async with server.episode("1</s>") as episode, aiohttp.ClientSession() as http:
        headers = {"Authorization": f"Bearer {episode.client.api_key}"}
        reply = await http.post(f"{server.endpoint.url}/chat/completions", data=content, headers=headers)
        assert reply.status == 400 and (await reply.json())["error"]["message"]
    assert not episode.session.fatal_error.done()


@on_loop
async def test_an_api_key_is_valid_for_one_episode_only(server):
    assert server.endpoint.url.startswith("http://127.0.0.1:")
    async with server.episode("1</s>") as first, server.episode("2</s>") as second:
        assert [(await episode.say(user("q"))).content for episode in (first, second)] == ["1", "2"]
        assert [model.id async for model in first.client.models.list()] == ["policy"]
        with pytest.raises(openai.NotFoundError, match="use POST /v1/chat/completions"):
            await first.client.embeddings.create(model="any", input="q")
    for client in (first.client, server.client):
        with pytest.raises(openai.AuthenticationError):
            await client.chat.completions.create(model="any", messages=[user("q")])


@on_loop
async def test_other_sampling_settings_get_one_warning(server, caplog):
    async with server.episode("1</s>") as episode:
        await episode.say(user("q"), temperature=1, top_p=1.0, frequency_penalty=0)
        assert not caplog.messages
        await episode.say(user("q"), temperature=0.2, seed=7)
        await episode.say(user("q"), top_p=0.5)
    (warning,) = caplog.messages
    assert "temperature=0.2, seed=7" in warning
