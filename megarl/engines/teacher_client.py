"""The client for a teacher model on a running SGLang server. It only reads, and changes nothing."""

import os
from collections.abc import Sequence
from typing import Any

import orjson
import requests
from requests.adapters import HTTPAdapter, Retry

from megarl.engines.launcher import KEY_VARIABLE
from megarl.errors import InputError, RunError

# About half a minute in all, for a proxy in front of the server to recover.
_RETRY = Retry(total=5, read=0, backoff_factor=1, status_forcelist=(429, 502, 503), allowed_methods=None)
_TOKENS_PER_REQUEST = 16384  # of /v1/detokenize


class TeacherServer:
    def __init__(self, url: str, timeout: float, *, retries: bool) -> None:
        """The API key is read here, on the controller, and goes to the worker with this object."""
        self.url, self._timeout, self._retries = url, timeout, retries
        self._key = os.environ.get(KEY_VARIABLE)

    def max_input_tokens(self) -> int:
        return self._request("server_info")["max_req_input_len"] - 1

    def token_texts(self, ids: Sequence[int]) -> list[str]:
        """Returns each token's text, as the teacher's tokenizer decodes it."""
        texts = []
        for first in range(0, len(ids), _TOKENS_PER_REQUEST):
            single_tokens = [[token] for token in ids[first : first + _TOKENS_PER_REQUEST]]
            texts += self._request("v1/detokenize", {"tokens": single_tokens, "skip_special_tokens": False})[
                "text"
            ]
        return texts

    def stop_tokens_among(self, ids: Sequence[int]) -> set[int]:
        """Returns those that the teacher stops at. SGLang lists none, so it is made to sample each."""
        if not ids:
            return set()
        forced = [{"max_new_tokens": 2, "temperature": 0, "logit_bias": {str(i): 100}} for i in ids]
        replies = self._request("generate", {"input_ids": [[0]] * len(ids), "sampling_params": forced})
        return {i for i, reply in zip(ids, replies, strict=True) if reply["output_ids"] == [i]}

    def logprobs(self, prompts: list[list[int]], responses: list[list[int]]) -> list[list[float]]:
        """Returns the teacher's log-prob of each response token, at a temperature of 1."""
        body = {
            "input_ids": [prompt + response for prompt, response in zip(prompts, responses, strict=True)],
            "sampling_params": {"max_new_tokens": 0},
            "return_logprob": True,
            "logprob_start_len": [len(prompt) - 1 for prompt in prompts],  # the first gets no log-prob
        }
        rows = []
        for reply, response in zip(self._request("generate", body), responses, strict=True):
            entries = reply["meta_info"].get("input_token_logprobs", [])[1:]
            if not _has_logprob_for_each(entries, response):
                raise RunError(
                    f"algorithm.teacher: {self.url} did not give a finite log-prob for all {len(response)} "
                    f"tokens; its request ended with {reply['meta_info'].get('finish_reason')}"
                )
            rows.append([entry[0] for entry in entries])
        return rows

    def _request(self, path: str, body: Any = None) -> Any:
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        method = "POST" if body else "GET"
        where = f"algorithm.teacher: the server at {self.url}"
        with requests.Session() as session:
            session.trust_env = False  # like the engines, it is never behind the user's proxy
            session.mount(self.url, HTTPAdapter(max_retries=_RETRY if self._retries else 0))
            try:
                url = f"{self.url}/{path}"
                reply = session.request(method, url, json=body, headers=headers, timeout=self._timeout)
            except requests.RequestException as error:
                raise RunError(f"{where} did not answer /{path}: {type(error).__name__}") from None
        if reply.status_code == 401:
            raise InputError(f"{where} wants its API key in {KEY_VARIABLE}")
        if not reply.ok:
            raise RunError(f"{where} refused /{path} with status {reply.status_code}: {reply.text[:500]}")
        try:
            return orjson.loads(reply.content)
        except orjson.JSONDecodeError:
            raise RunError(f"{where} is not an SGLang server: its answer to /{path} is not JSON") from None


def _has_logprob_for_each(entries: list[list[Any]], tokens: list[int]) -> bool:
    # SGLang scores its vocabulary's last token like any other, but reports its id as 0.
    return len(entries) == len(tokens) and all(
        logprob is not None and reported_id in (token, 0)
        for (logprob, reported_id, *_), token in zip(entries, tokens, strict=True)
    )
