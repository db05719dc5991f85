"""The worker that gets log-probs from a teacher's SGLang server, and puts them in Ray's object store."""

import math
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from megarl.batch import Batch
from megarl.batch.remote_fields import RowRef
from megarl.cluster.object_store import store_rows
from megarl.engines.teacher_client import TeacherServer

_ROWS_PER_REQUEST = 16
_CONCURRENT_REQUESTS = 8


class TeacherWorker:
    def __init__(self, server: TeacherServer, last_token: int) -> None:
        """`last_token` replaces any id beyond the tokenizer's, which only pads the model's vocabulary."""
        self._server, self._last_token = server, last_token

    def score(self, batch: Batch) -> list[RowRef]:
        """Returns a reference to each row's log-probs, which are NaN for tokens that were not sampled."""
        parts = [batch.select(rows) for rows in torch.arange(len(batch)).split(_ROWS_PER_REQUEST)]
        with ThreadPoolExecutor(_CONCURRENT_REQUESTS) as pool:
            return store_rows([row for rows in pool.map(self._score, parts) for row in rows])

    def _score(self, batch: Batch) -> list[Tensor]:
        prompts, responses = (
            ids.like(ids.values.clamp(max=self._last_token)).tolist()
            for ids in (batch.prompt_ids, batch.response_ids)
        )
        rows = zip(self._server.logprobs(prompts, responses), batch.response_mask.rows(), strict=True)
        return [torch.tensor(logprobs).where(sampled, math.nan) for logprobs, sampled in rows]
