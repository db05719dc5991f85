"""The `reward_model` reward: a sequence classifier on an SGLang server scores the conversation.

The server gets token ids. Given text, it would add a second BOS to the one that the chat template writes.
"""

import asyncio
import json
import math
import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from transformers import TokenizersBackend
from transformers.utils import cached_file

from megarl.chat.messages import Message, images_of, text_of
from megarl.chat.template import ChatTemplate
from megarl.chat.thinking import after_thinking
from megarl.config.schema.data import DataConfig
from megarl.errors import InputError
from megarl.rewards.score import GradingError
from megarl.rewards.server import RewardServer
from megarl.rewards.server_settings import RewardModelSettings

_KEY = "reward.kwargs.model"
_DEFAULT_LABELS = ("LABEL_0", "LABEL_1")  # transformers stores no labels if they are these
_TRIAL: list[Message] = [
    {"role": "user", "content": "What is 12 + 30?"},
    {"role": "assistant", "content": "It is 42."},
]


class RewardModel:
    """An async reward function. It is built once in each grader process, from `reward.kwargs`."""

    def __init__(self, settings: RewardModelSettings, environment: Mapping[str, str] = os.environ) -> None:
        self._settings = settings
        model_config, self._tokenizer = _load_files(settings.model)
        self._template = ChatTemplate(self._tokenizer, DataConfig(), key=_KEY)
        self._pad_id = model_config.get("text_config", model_config).get("pad_token_id")
        names = model_config.get("id2label", {})
        self._labels = [names[number] for number in sorted(names, key=int)]
        url = settings.base_url.rstrip("/").removesuffix("/v1")  # /classify is beside OpenAI's API, not in it
        self._server = RewardServer("the reward model", url, settings, environment)

    async def __call__(self, solution_str: str, messages: list[Message]) -> float:
        if images_of(messages):
            raise GradingError("the conversation has an image, and the reward_model reward reads only text")
        conversation: list[Message] = [*messages, {"role": "assistant", "content": solution_str}]
        if not self._settings.show_thinking:
            conversation = [_without_thinking(message) for message in conversation]
        try:
            ids = self._encode(self._render(conversation))
        except InputError as error:
            raise GradingError(str(error)) from None
        return self._score(await self._logits(ids))

    async def check(self) -> None:
        """Scores a short conversation, and compares the server's tokenizer with that of `model`."""
        try:
            text = self._render(_TRIAL)
            self._score(await self._logits(self._encode(text)))
            reply = await self._server.post("/tokenize", {"prompt": text, "add_special_tokens": False})
        finally:
            await self._server.close()
        if not isinstance(reply, dict) or reply.get("tokens") != self._tokenize(text):
            raise self._server.error(
                f"has another tokenizer than {self._settings.model}",
                f"set {_KEY} to the model that it serves",
            )

    def _render(self, conversation: list[Message]) -> str:
        return self._template.render(conversation, "the conversation", add_generation_prompt=False)

    def _tokenize(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def _encode(self, text: str) -> list[int]:
        ids = self._tokenize(text)
        # transformers scores the last token that is not padding, and SGLang the very last. They would differ
        # for a model that pads with the token that ends a turn.
        while len(ids) > 1 and ids[-1] == self._pad_id:
            ids.pop()
        return ids

    async def _logits(self, ids: list[int]) -> list[float]:
        reply = await self._server.post("/classify", {"input_ids": ids})
        try:
            logits = [float(logit) for logit in reply["embedding"]]
            tokens_read = reply["meta_info"]["prompt_tokens"]
        except (LookupError, TypeError, ValueError):
            raise self._server.error("sent no scores", str(reply)) from None
        if tokens_read != len(ids):  # it was launched with --allow-auto-truncate
            raise self._server.error(
                f"read only {tokens_read} of the conversation's {len(ids)} tokens",
                "raise its --context-length, or lower rollout.max_new_tokens",
            )
        return logits

    def _score(self, logits: list[float]) -> float:
        labels = self._labels or [*_DEFAULT_LABELS[: max(1, len(logits))]]
        if len(logits) != len(labels):
            raise self._server.error(
                f"is not the sequence classifier {self._settings.model}",
                f"it gives {len(logits)} numbers, where that model's config has {len(labels)} labels",
            )
        logit = logits[self._label_index(labels)]
        if self._settings.activation == "identity":
            return logit
        if self._settings.activation == "sigmoid":
            logits = [logit, 0.0]
        elif len(logits) == 1:
            raise InputError("reward.kwargs.activation: the softmax of one label is always 1; use sigmoid")
        highest = max(logits)
        return math.exp(logit - highest) / sum(math.exp(each - highest) for each in logits)

    def _label_index(self, labels: list[str]) -> int:
        label = self._settings.label
        if label is None and len(labels) == 1:
            return 0
        if isinstance(label, int) and 0 <= label < len(labels):
            return label
        if label in labels:
            return labels.index(str(label))
        raise InputError(
            f"reward.kwargs.label: must be the name or index of one of these labels: {', '.join(labels)}"
        )


def check_server(settings: RewardModelSettings, environment: Mapping[str, str], timeout: float) -> None:
    """Raises InputError unless the server answers, and serves the classifier that the settings describe."""
    model = RewardModel(settings, environment)
    with ThreadPoolExecutor(1) as thread:  # the caller's own thread may be running an event loop
        try:
            thread.submit(asyncio.run, asyncio.wait_for(model.check(), timeout)).result()
        except TimeoutError:
            problem = f"the reward model at {settings.base_url} did not answer in {timeout:g} s"
            raise InputError(f"reward.function: {problem}") from None
        except GradingError as error:
            raise InputError(f"reward.function: {error}") from None


def _load_files(model: str) -> tuple[dict[str, Any], Any]:
    """Returns the config and the tokenizer of a folder, or of a model on the hub."""
    model = str(Path(model).expanduser())
    try:
        config = json.loads(Path(str(cached_file(model, "config.json"))).read_bytes())
        tokenizer = TokenizersBackend.from_pretrained(model)  # unlike AutoTokenizer, it imports no torch
    except Exception as error:  # the tokenizers library raises plain Exceptions
        raise InputError(f"{_KEY}: cannot load a config and a tokenizer from {model}: {error}") from None
    if not tokenizer.chat_template:
        raise InputError(f"{_KEY}: {model} has no chat template")
    return config, tokenizer


def _without_thinking(message: Message) -> Message:
    """Leaves what a user would be shown. That is nothing, if the thinking never ends."""
    if message["role"] != "assistant":
        return message
    shown = message.copy()
    shown.pop("reasoning_content", None)
    content = text_of(message) if message.get("content") else ""
    answer = after_thinking(content) or ""
    shown["content"] = content if answer == content else answer.lstrip()
    return shown
