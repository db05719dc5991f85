"""Images from a prompt, an environment or an agent to a batch. transformers' processor is the reference."""

import asyncio
import json
import random
from pathlib import Path
from types import SimpleNamespace

import openai
import pytest

from megarl.chat.images import ImageStore
from megarl.chat.messages import normalize_message, with_images
from megarl.chat.tokenizer import ChatTokenizer
from megarl.config import Config
from megarl.controller.sources.live import LiveSource
from megarl.data import Prompt
from megarl.errors import InputError
from megarl.rollout.groups import GroupSampler
from megarl.rollout.image_support import read_image_support
from megarl.rollout.sft_checks import check_sft_rows
from megarl.rollout.template_checks import check_chat_template
from megarl.workers import sft_worker
from tests.support import scripted_model
from tests.support.agent_endpoint import Server, assistant, on_loop, user
from tests.support.image_inputs import (
    data_url,
    in_base64,
    picture,
    pixels_in,
    pixels_of,
    reference_ids,
    save_files,
    text,
)
from tests.support.published_templates import FOLDER
from tests.support.scripted_model import ScriptedEngine, tool_call_text

A, B = picture(0), picture(1, 8, 20)
PLACEHOLDER = len(scripted_model.VOCAB)
ENVIRONMENT = """
from pathlib import Path
from PIL import Image
from megarl.envs import Step

class Viewer:
    async def reset(self, prompt):
        self.folder = Path(prompt.extra_info["folder"])
        return prompt.messages

    async def step(self, turn):
        if turn.text == "end":
            return Step(reward=1)
        file = self.folder / f"{turn.text}.png"
        image = Image.open(file) if turn.text == "b" else file
        parts = [{"type": "text", "text": "see"}, {"type": "image", "image": image}]
        return Step([{"role": "user", "content": parts}])
"""


def image(given):
    return {"type": "image", "image": given}


def url_part(url):
    return {"type": "image_url", "image_url": {"url": url}}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    def make(kind):
        folder = tmp_path_factory.mktemp(kind)
        processor = save_files(folder, kind)
        config = Config(model={"path": str(folder)}, run={"dir": str(folder / "run")}, reward={"workers": 1})
        support = read_image_support(folder, config.model)
        store = ImageStore(folder / "run" / "images")

        def prompt(*messages, **fields):
            return Prompt(with_images(map(normalize_message, messages), store.add), **fields)

        return SimpleNamespace(
            folder=folder, processor=processor, config=config, support=support, prompt=prompt
        )

    return {kind: make(kind) for kind in ("smolvlm", "qwen3_vl")}


@pytest.fixture(params=["smolvlm", "qwen3_vl"])
def model(models, request):
    return models[request.param]


def run_groups(config, *jobs, limit=999):
    """A job is a prompt and an engine."""

    async def main():
        sampler = GroupSampler(config, limit)
        try:
            return [await sampler.run_group(prompt, 0, 1, engine) for prompt, engine in jobs]
        finally:
            await sampler.close()

    return asyncio.run(main())


def assert_has_images(model, ids, paths, spans, images):
    assert pixels_in(paths) == pixels_of(images)
    for (start, stop), each in zip(spans, images, strict=True):
        alone = model.processor(text=model.processor.image_token, images=[each])["input_ids"][0]
        assert ids[start:stop] == list(alone)


def assert_row(model, batch, expected_ids, images):
    ids = batch.prompt_ids.tolist()[0] + batch.response_ids.tolist()[0]
    assert ids == expected_ids
    assert_has_images(model, ids, batch.images[0], batch.image_spans[0], images)


@pytest.mark.parametrize("settings", [0, 1])
def test_the_tokens_of_any_size_of_image_are_the_processors(model, settings):
    import transformers

    other = {"do_image_splitting": False} if model.processor.image_token == "<image>" else {"max_pixels": 200}
    settings = other if settings else {}
    processor = transformers.AutoProcessor.from_pretrained(model.folder, **settings)
    support = read_image_support(model.folder, model.config.model.updated({"processor": settings}))
    chat, rng = ChatTokenizer(model.folder, model.config.data, images=support), random.Random(0)
    for _ in range(40):
        first, second = (picture(0, rng.randint(4, 70), rng.randint(4, 70)) for _ in range(2))
        message = user([image(first), image(second), text("a\n"), image(first)])
        assert chat.encode_prompt(model.prompt(message).messages, "") == reference_ids(processor, [message])


def test_a_prompt_is_sampled_whole_or_not_at_all(model):
    message = user([text("a"), image(A), image(B)])
    expected = reference_ids(model.processor, [message])
    engine = ScriptedEngine("x</s>")
    [batch] = run_groups(model.config, (model.prompt(message), engine), limit=len(expected))
    assert_row(model, batch, expected + scripted_model.as_sampled("x</s>"), [A, B])
    assert [(each.start, each.stop) for each in engine.images[0]] == list(batch.image_spans[0])
    [batch] = run_groups(model.config, (model.prompt(message), engine), limit=len(expected) - 1)
    assert (batch.loss_multiplier.tolist(), batch.images, len(engine.requests)) == ([0], [()], 1)


@pytest.mark.parametrize("images", [[], [A]])
def test_text_that_spells_the_placeholder_stays_text(model, images):
    token = model.processor.image_token
    chat = ChatTokenizer(model.folder, model.config.data, images=model.support)
    messages = model.prompt(user([text(f"a{token}"), *map(image, images), text(token)])).messages
    ids = chat.encode_prompt(messages, "", tools=[{"type": "function", "function": {"name": token}}])
    spans = chat.find_images(ids, messages)
    assert_has_images(model, ids, [span.path for span in spans], [span[1:] for span in spans], images)
    assert ids.count(PLACEHOLDER) == sum(ids[span.start : span.stop].count(PLACEHOLDER) for span in spans)
    assert chat.decode(ids).count(token) == 3


def test_a_template_may_neither_drop_an_image_nor_lose_plain_text(models):
    model = models["smolvlm"]

    def render(template, *messages):
        config = model.config.data.updated({"chat_template_args": {"chat_template": template}})
        chat = ChatTokenizer(model.folder, config, images=model.support)
        return chat.unmarked(chat.template.render(model.prompt(*messages).messages, "it"))

    only_parts = "{% for m in messages %}{% for p in m.content %}{{ p.text }}IMAGE{% endfor %}{% endfor %}"
    marking = only_parts.replace("IMAGE", "{{ '<image>' if p.type == 'image' }}")
    assert render(marking, user("a"), user([image(A), text("b")])) == "a<image>b"
    with pytest.raises(InputError, match="0 times for 1 images"):
        render(only_parts, user([image(A)]))


@pytest.mark.parametrize("name", ["smolvlm", "smolvlm_v2", "qwen3_vl", "qwen3_5_nothink"])
def test_published_templates_place_a_users_image_and_a_tools(models, name):
    model = models["smolvlm" if "smol" in name else "qwen3_vl"]
    arguments = {"chat_template": (FOLDER / f"{name}.jinja").read_text()}
    config = model.config.data.updated({"chat_template_args": arguments})
    chat = ChatTokenizer(model.folder, config, images=model.support)
    result = {"role": "tool", "content": [text("r"), image(B)]}
    messages = [user([image(A), text("q")]), assistant([text("x")]), result]
    rendered = model.processor.apply_chat_template(messages, add_generation_prompt=True, **arguments)
    expected = list(model.processor(text=rendered, images=[A, B])["input_ids"][0])
    stored = model.prompt(*messages).messages
    assert chat.encode_prompt(stored, "") == expected
    observation = chat.encode_observation(stored[2:], None, 999)
    assert (
        observation == expected[-len(observation) :] and len(chat.find_images(observation, stored[2:])) == 1
    )
    # The text is shown too where nothing tells the tokenizer that the model takes images.
    assert "Why?" in ChatTokenizer(model.folder, config).template.render([user("Why?")], "")


def test_an_environments_images_are_observed_and_a_bad_one_fails_its_episode_alone(models, tmp_path):
    model = models["smolvlm"]
    (tmp_path / "viewer.py").write_text(ENVIRONMENT)
    A.save(tmp_path / "a.png")
    B.save(tmp_path / "b.png")
    prompt = model.prompt(user([image(A)]), extra_info={"folder": str(tmp_path)})
    settings = {"environment": f"{tmp_path}/viewer.py:Viewer", "max_turns": 5, "max_new_tokens": 100}
    config = model.config.updated({f"rollout.{key}": value for key, value in settings.items()})
    engine = ScriptedEngine("b</s>", "a</s>", "end</s>")
    scripts = ScriptedEngine("none</s>"), engine, ScriptedEngine("b</s>")
    failed, batch, cut = run_groups(config, *((prompt, script) for script in scripts))

    assert "none.png' is missing" in failed.error[0] and batch.reward.tolist() == [1]
    seen = [user([image(A)]), assistant("b"), user([text("see"), image(B)])]
    seen += [assistant("a"), user([text("see"), image(A)]), assistant("end")]
    assert_row(model, batch, reference_ids(model.processor, seen, add_generation_prompt=False), [A, B, A])
    assert scripted_model.decode(batch.response_ids.values[batch.response_mask.values]) == "b</s>a</s>end</s>"
    assert [len(images) for images in engine.images] == [1, 2, 3]
    # The budget ends the last episode before an image, and not within it.
    ids = cut.prompt_ids.tolist()[0] + cut.response_ids.tolist()[0]
    assert cut.truncated.all() and ids.count(PLACEHOLDER) == sum(
        ids[start:stop].count(PLACEHOLDER) for start, stop in cut.image_spans[0]
    )
    assert_has_images(model, ids, cut.images[0], cut.image_spans[0], [A, *[B] * (len(cut.images[0]) - 1)])


def test_sft_trains_on_the_answers_between_images(model, monkeypatch):
    monkeypatch.setattr(sft_worker, "store_batch", lambda batch: batch)
    messages = [user([image(A), text("q")]), assistant("x"), user([image(B)]), assistant("y")]
    worker = sft_worker.SFTWorker(model.config, model.folder, 999)
    batch = worker.prepare({0: model.prompt(*messages)})
    expected = reference_ids(model.processor, messages, add_generation_prompt=False)
    assert_row(model, batch, expected, [A, B])
    assert scripted_model.decode(batch.response_ids.values[batch.response_mask.values]) == "x</s>y</s>"

    answer = f"a {model.processor.image_token} tag"
    spelling = model.prompt(messages[0], assistant(answer))
    check_sft_rows(worker._builders[""], [spelling])
    batch = worker.prepare({0: spelling})
    assert scripted_model.decode(batch.response_ids.values[batch.response_mask.values]) == f"{answer}</s>"
    short = sft_worker.SFTWorker(model.config, model.folder, len(expected) - 1)
    assert short.prepare({0: model.prompt(*messages)}).images == [()]


@pytest.mark.parametrize(
    ("settings", "error"),
    [
        ({"model.processor": None}, "model.processor is null"),
        ({"data.chat_template": False}, "data.chat_template is off"),
        ({"reward.function": "reward_model"}, "reward_model reward reads only text"),
        ({"rollout.urls": ["http://localhost:1"]}, "rollout.urls"),
        ({"algorithm.objective": "distill", "algorithm.teacher": "TEXT"}, "the teacher, .* takes only text"),
        ({"model.path": "TEXT"}, "takes only text"),
    ],
)
def test_a_run_that_cannot_take_images_refuses_their_row(models, model_folder, tmp_path, settings, error):
    rows = [{"prompt": "q"}, {"prompt": "q", "image": data_url(A)}]
    (tmp_path / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    settings = {
        key: str(model_folder("qwen3")) if value == "TEXT" else value for key, value in settings.items()
    }
    if "reward.function" in settings:
        settings["reward.kwargs"] = {"base_url": "http://localhost:1", "model": "unused"}
    config = models["smolvlm"].config.updated({"data.train": [str(tmp_path / "a.jsonl")]} | settings)
    with pytest.raises(InputError, match=rf"a\.jsonl, line 2: .*{error}"):
        LiveSource.read_tasks(config, read_image_support(Path(config.model.path), config.model))


def test_a_shape_that_the_processor_refuses_is_found_before_the_run(models):
    model = models["qwen3_vl"]
    prompts = [model.prompt(user([image(picture(0, n, 1))]), origin=f"row {n}") for n in (200, 201)]
    with pytest.raises(InputError, match=r"row 201: .*aspect ratio"):
        check_chat_template(model.folder, model.config.data, prompts, images=model.support)


@pytest.fixture(scope="module")
def server(models):
    with asyncio.Runner() as runner:
        model = models["smolvlm"]
        server = Server(model.folder, runner, run={"dir": model.config.run.dir})
        server.model = model
        yield server
        runner.run(server.close())


async def through_chat(episode):
    options = {"tools": [{"type": "function", "function": {"name": "f", "parameters": {}}}]}
    question = user([text("q"), url_part(data_url(A))])
    reply = await episode.say(question, **options)
    result = {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": [url_part(data_url(B))]}
    await episode.say(question, reply, result, **options)


async def through_responses(episode):
    options = {
        "model": "any",
        "tools": [{"type": "function", "name": "f", "parameters": {}, "strict": False}],
    }
    parts = [{"type": "input_text", "text": "q"}, {"type": "input_image", "image_url": data_url(A)}]
    reply = await episode.client.responses.create(input=[user(parts)], **options)
    output = [{"type": "input_image", "image_url": data_url(B), "detail": "auto"}]
    result = {"type": "function_call_output", "call_id": reply.output[0].call_id, "output": output}
    await episode.client.responses.create(input=[result], previous_response_id=reply.id, **options)


async def through_messages(episode):
    def block(given):
        return {
            "type": "image",
            "source": {"type": "base64", "media_type": "image/png", "data": in_base64(given)},
        }

    options = {"model": "any", "max_tokens": 99, "tools": [{"name": "f", "input_schema": {}}]}
    question = user([text("q"), block(A)])
    reply = await episode.anthropic.messages.create(messages=[question], **options)
    result = user([{"type": "tool_result", "tool_use_id": reply.content[0].id, "content": [block(B)]}])
    await episode.anthropic.messages.create(messages=[question, assistant(reply.content), result], **options)


def assert_transcript(model, row, images):
    assert_has_images(model, row.ids, [i.path for i in row.images], [i[1:] for i in row.images], images)


@on_loop
async def test_all_protocols_give_one_row_with_the_questions_image_and_the_tools(server):
    rows = []
    for converse in (through_chat, through_responses, through_messages):
        async with server.episode(tool_call_text("f", "{}") + "</s>", "x</s>") as episode:
            await converse(episode)
        [row] = episode.conversation.rows
        assert_transcript(server.model, row, [A, B])
        assert episode.engine.images == [list(row.images[:1]), list(row.images)]
        rows.append((row.ids, row.response_mask))
    assert rows[0] == rows[1] == rows[2]


@on_loop
async def test_a_branch_keeps_the_images_before_it_and_another_image_is_another_conversation(server):
    first, second, twin = (user([url_part(data_url(each))]) for each in (A, B, picture(2)))
    async with server.episode("x</s>") as episode:
        await episode.say(first)
        await episode.say(first, assistant("x"), second)
        await episode.say(first, assistant("x"), twin, assistant("pre"))
        await episode.say(twin, assistant("x"), second)
    expected = [[A, B], [A, picture(2)], [picture(2), B]]
    for row, images, sent in zip(episode.conversation.rows, expected, episode.engine.images[1:], strict=True):
        assert_transcript(server.model, row, images)
        assert sent == list(row.images)


@on_loop
async def test_a_request_names_no_file_but_a_stored_image_and_may_be_large(server, tmp_path):
    A.save(tmp_path / "private.png")
    async with server.episode("x</s>") as episode:
        for url, error in [
            (str(tmp_path / "private.png"), "not read here"),
            (f"{server.endpoint.url}/a.png", "fetches none"),
            (data_url(A)[:-40], "broken"),
        ]:
            with pytest.raises(openai.BadRequestError, match=error):
                await episode.say(user([url_part(url)]))
        await episode.say(*server.model.prompt(user([image(B)])).messages)
        await episode.say(user([url_part(data_url(large := picture(3, 700, 700)))]))
    assert pixels_in(row.images[0].path for row in episode.conversation.rows) == pixels_of([B, large])
