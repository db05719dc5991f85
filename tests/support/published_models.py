"""The agents' endpoint and the real parsers under a published chat template, in front of a scripted engine.

What the engine samples for a message is what transformers renders for it, without any code of megarl's.
"""

import contextlib
import itertools
import json
import re

import aiohttp
from transformers.utils.chat_template_utils import render_jinja_template

from megarl.chat.tokenizer import common_prefix_length
from megarl.config import Config
from megarl.engines.completion import Completion
from megarl.rollout.agents.conversation import Conversation
from megarl.rollout.agents.endpoint import AgentEndpoint
from megarl.rollout.agents.session import AgentSession
from megarl.rollout.context import RolloutContext
from tests.support.published_templates import TEMPLATES, TOOLS
from tests.support.shared_parser_pool import SharedParserPool

# These write calls only if the content is None.
CALLS_WITHOUT_CONTENT = ["deepseekv3_v3", "deepseek_r1_distill", "deepseek_r1_distill_v2"]
SYSTEM = {"role": "system", "content": "You may call look_up and write_note."}
QUESTION = {"role": "user", "content": "Why?"}


class PublishedModel:
    """A published template, with megarl's endpoint in front of it."""

    def __init__(self, template, folder, http, **settings):
        self.template, self.http = template, http
        rollout = {"agent": "unused:run", "max_new_tokens": 9999} | settings.pop("rollout", {})
        config = Config(model={"path": str(folder)}, rollout=rollout, **settings)
        self.context = RolloutContext(config, 9999)
        self.source = self.context.chat.template.source
        self.endpoint = AgentEndpoint(self.context)
        self.opening = [QUESTION] if self.context.chat.template.shows_tools else [SYSTEM, QUESTION]

    def render(self, messages, *, prompt):
        """Renders with transformers alone. Some of DeepSeek's templates want arguments as text."""
        messages = json.loads(json.dumps(messages))
        for message in messages:
            if message.get("tool_calls") and self.template.name.startswith("deepseek"):
                message["content"] = (
                    None if self.template.name in CALLS_WITHOUT_CONTENT else message["content"]
                )
                for function in (each["function"] for each in message["tool_calls"]):
                    if "tojson" not in self.source:
                        function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
        tokens = {"bos_token": self.template.bos or "", "eos_token": self.template.stops[0]}
        options = {"chat_template": self.source, "add_generation_prompt": prompt, **tokens}
        return render_jinja_template([messages], tools=TOOLS, **options)[0][0]

    def write(self, message):
        """Returns the text that the model samples for the message, and the token that ends it."""
        prompt, whole = self.render([QUESTION], prompt=True), self.render([QUESTION, message], prompt=False)
        before_thinking = prompt.rpartition("<think>")[0]
        if whole.startswith(prompt):
            text = whole.removeprefix(prompt)
        elif prompt.rstrip().endswith("<think>"):  # the prompt opens thinking that the turn does not show
            text = "</think>" + whole.removeprefix(before_thinking).removeprefix("</think>")
        else:
            text = whole[common_prefix_length(prompt, whole) :]
        if end := re.search("|".join(map(re.escape, self.template.stops)), text):
            return text[: end.start()], end[0]
        if self.template.model_type.startswith("glm"):  # it ends a turn by opening the next
            return text, "<|observation|>" if message.get("tool_calls") else "<|user|>"
        return text, self.template.stops[0]  # DeepSeek's first templates forget to end a turn of one call

    def completion(self, text, stop_string=None):
        ids = self.context.chat.encode(text)
        return Completion(ids, [-1.0] * len(ids), False, stop_string, 0)

    async def parse(self, text, tools=TOOLS, stop_string=None):
        """`text` includes what ended the turn."""
        prompt_end = self.render([QUESTION], prompt=True)[-40:]
        return await self.context.parser.parse(prompt_end, self.completion(text, stop_string), tools, 0)

    def trained(self, rows):
        """Returns the text that trains, for each row."""
        ids = [list(itertools.compress(row.response_ids, row.response_mask)) for row in rows]
        return [self.context.chat.decode(each, special=True) for each in ids]

    @contextlib.asynccontextmanager
    async def episode(self):
        episode = Episode(self)
        with self.endpoint.key_for(episode.session) as episode.key:
            yield episode
            await episode.session.close()


class Refused(Exception):
    pass


class Episode:
    def __init__(self, model):
        self.model = model
        self.conversation = Conversation(model.context, self._generate)
        self.session = AgentSession(model.context, self.conversation)

    async def _generate(self, input_ids, max_tokens, stop=(), images=()):
        self.last_input = self.model.context.chat.decode(input_ids, special=True)
        return self.model.completion(self.next_turn)

    async def ask(self, messages, turn):
        """Returns the reply to the messages, for which the engine samples `turn`."""
        self.next_turn = turn
        url = f"{self.model.endpoint.url}/chat/completions"
        body = {"model": "policy", "messages": messages, "tools": TOOLS}
        async with self.model.http.post(url, json=body, headers={"Authorization": f"Bearer {self.key}"}) as r:
            reply = await r.json()
        if "error" in reply:
            raise Refused(reply["error"]["message"])
        return reply["choices"][0]["message"]

    @property
    def trained(self):
        return self.model.trained(self.conversation.rows)


class PublishedModels:
    """Starts each model when it is first asked for. They share one process for their parsers."""

    def __init__(self, folder):
        self.folder = folder
        self.parsers = SharedParserPool()
        self.http = aiohttp.ClientSession()
        self._started = {}

    async def get(self, name, **settings):
        key = name, repr(settings)
        if key not in self._started:
            folder = TEMPLATES[name].save_tokenizer(self.folder / name)
            self._started[key] = PublishedModel(TEMPLATES[name], folder, self.http, **settings)
            await self._started[key].endpoint.start()
        return self._started[key]

    async def close(self):
        for part in (self.http, *(model.endpoint for model in self._started.values()), self.parsers.pool):
            await part.close()
