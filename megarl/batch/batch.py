"""The batch: a row a sequence of tokens, with every field declared."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from megarl.batch.ragged import LazyRagged, Ragged
from megarl.batch.remote_fields import RemoteRagged, RemoteTexts
from megarl.errors import suggest

FIELDS: dict[str, "Field[Any]"] = {}


class Field[T]:
    """Declares a field. One with a default is in every batch; any other only once it is set."""

    def __init__(self, dtype: torch.dtype | None = None, default: Any = None) -> None:
        self.dtype, self.default = dtype, default

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name
        FIELDS[name] = self

    def __get__(self, batch: "Batch", owner: type) -> T:
        if batch is None:
            return self
        if self.name not in batch:
            raise AttributeError(f"the batch has no {self.name}")
        return batch.fields[self.name]

    def __set__(self, batch: "Batch", value: T) -> None:
        raise AttributeError(f"a batch does not change; use replace({self.name}=...)")

    def check(self, value: Any, rows: int, fields: Mapping[str, Any]) -> T:
        """The value in its declared form."""
        raise NotImplementedError

    def fill(self, rows: int, fields: Mapping[str, Any]) -> T:
        raise NotImplementedError

    def select(self, value: T, rows: Tensor) -> T:
        raise NotImplementedError

    def cat(self, values: Sequence[T]) -> T:
        raise NotImplementedError


def _dense(name: str, value: Any, dtype: torch.dtype | None, rows: int) -> Tensor:
    tensor = torch.as_tensor(value, dtype=dtype)
    if tensor.shape not in ((rows,), (rows, 1)):
        raise ValueError(f"{name} must have the shape [{rows}], not {list(tensor.shape)}")
    return tensor.reshape(rows)


class PerSample(Field[Tensor]):
    """A dense `[B]` tensor."""

    def check(self, value: Any, rows: int, fields: Mapping[str, Any]) -> Tensor:
        return _dense(self.name, value, self.dtype, rows)

    def fill(self, rows: int, fields: Mapping[str, Any]) -> Tensor:
        return torch.full((rows,), self.default, dtype=self.dtype)

    def select(self, value: Tensor, rows: Tensor) -> Tensor:
        return value[rows]

    def cat(self, values: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(values))


class PerName(Field[dict[str, Tensor]]):
    """Named `[B]` tensors, NaN in the rows that lack the name."""

    def check(self, value: Any, rows: int, fields: Mapping[str, Any]) -> dict[str, Tensor]:
        return {key: _dense(f"{self.name}.{key}", value[key], self.dtype, rows) for key in sorted(value)}

    def fill(self, rows: int, fields: Mapping[str, Any]) -> dict[str, Tensor]:
        return {}

    def select(self, value: dict[str, Tensor], rows: Tensor) -> dict[str, Tensor]:
        return {key: column[rows] for key, column in value.items()}

    def cat(self, values: Sequence[dict[str, Tensor]]) -> dict[str, Tensor]:
        return {key: torch.cat([value[key] for value in values]) for key in values[0]}


class Text(Field[Any]):
    """A string a row. Reading it gives a list, also if the strings are in the store."""

    def __get__(self, batch: "Batch", owner: type) -> list[str]:
        texts = super().__get__(batch, owner)
        return texts.strings if isinstance(texts, RemoteTexts) else texts

    def check(self, value: Any, rows: int, fields: Mapping[str, Any]) -> list[str] | RemoteTexts:
        if len(value) != rows:
            raise ValueError(f"{self.name} must have {rows} rows, not {len(value)}")
        return value if isinstance(value, RemoteTexts) else list(value)

    def fill(self, rows: int, fields: Mapping[str, Any]) -> list[str]:
        return [self.default] * rows

    def select(self, value: list[str] | RemoteTexts, rows: Tensor) -> list[str] | RemoteTexts:
        if isinstance(value, RemoteTexts):
            return RemoteTexts([value.places[row] for row in rows.tolist()])
        return [value[row] for row in rows.tolist()]

    def cat(self, values: Sequence[Any]) -> list[str] | RemoteTexts:
        if all(isinstance(value, RemoteTexts) for value in values):
            return RemoteTexts([place for value in values for place in value.places])
        lists = (value.strings if isinstance(value, RemoteTexts) else value for value in values)
        return [text for texts in lists for text in texts]


class PerRow(Field[Ragged]):
    """A list a row, of any length."""

    def check(self, value: Any, rows: int, fields: Mapping[str, Any]) -> Ragged:
        assert self.dtype is not None
        if isinstance(value, LazyRagged) and (len(value), value.dtype) == (rows, self.dtype):
            return value
        ragged = value if isinstance(value, Ragged) else Ragged.from_rows(value, self.dtype)
        if len(ragged) != rows or ragged.values.ndim != 1:
            raise ValueError(f"{self.name} must be {rows} flat lists")
        return ragged if ragged.values.dtype == self.dtype else ragged.like(ragged.values.to(self.dtype))

    def select(self, value: Ragged, rows: Tensor) -> Ragged:
        return value.select(rows)

    def cat(self, values: Sequence[Ragged]) -> Ragged:
        stored = [value for value in values if isinstance(value, RemoteRagged)]
        return RemoteRagged.join(stored) if len(stored) == len(values) else Ragged.cat(values)


class PerToken(PerRow):
    """An entry for each response token."""

    def check(self, value: Any, rows: int, fields: Mapping[str, Any]) -> Ragged:
        ragged = super().check(value, rows, fields)
        if not torch.equal(ragged.lengths, fields["response_ids"].lengths):
            raise ValueError(f"{self.name} must have one entry for each response token")
        return ragged

    def fill(self, rows: int, fields: Mapping[str, Any]) -> Ragged:
        response = fields["response_ids"]
        return response.like(torch.full(response.values.shape, self.default, dtype=self.dtype))


class Batch:
    """Samples on their way from rollout to loss. NaN stands for a number that a row or token lacks."""

    # From the rollout.
    group = PerSample(torch.int64)
    episode = PerSample(torch.int64, default=-1)  # within its group; at -1, a row is an episode of its own
    prompt_ids = PerRow(torch.int32)
    response_ids = PerRow(torch.int32)
    reward = PerSample(torch.float64)  # raw; NaN where the grader failed, or nothing was graded
    components = PerName(torch.float64, default={})
    truncated = PerSample(torch.bool, default=False)
    looping = PerSample(torch.bool, default=False)  # truncated, and repeating itself at its end
    # Of an agent's whole episode, on each of its rows; 0 in other rows.
    turns = PerSample(torch.int64, default=0)
    cut_turns = PerSample(torch.int64, default=0)  # cut by a length limit, and the agent went on
    mask_sample = PerSample(torch.bool, default=False)
    loss_multiplier = PerSample(torch.float64, default=1.0)
    weight_version = PerSample(torch.int64, default=0)  # the oldest that sampled the row
    response_mask = PerToken(torch.bool, default=True)  # false on observations
    logprobs = PerToken(torch.float32, default=math.nan)  # the engine's; NaN where it did not sample
    routed_experts = PerRow(torch.int16)  # flat [prompt and response tokens, layers, top k]; -1 if unknown
    prompt_index = PerSample(torch.int64, default=-1)  # the prompt's place in its data set
    task = Text(default="")
    data_source = Text(default="")
    prompt_text = Text(default="")
    response_text = Text(default="")
    error = Text(default="")  # why the grader or the environment failed
    info = Text(default="")  # a JSON object: what the grader returned besides numbers
    ground_truth = Text(default="")  # the prompt's, as JSON
    extra_info = Text(default="")  # likewise

    # From the trainers' forward passes; NaN in the rows and tokens that were not computed.
    old_logprobs = PerToken(torch.float32)
    ref_logprobs = PerToken(torch.float32)
    teacher_logprobs = PerToken(torch.float32)
    values = PerToken(torch.float32)  # of the state before each token
    next_value = PerSample(torch.float32)  # of the state after the last token
    logprob_gap = PerSample(torch.float64, default=math.nan)

    # From the mask and the estimator.
    reasons = PerSample(torch.int64)  # a bit a reason
    masked_by_rule = PerName(torch.bool)  # by the name of the user's rule; absent if there is none
    sample_mask = PerSample(torch.float64)
    votes = PerSample(torch.bool)
    advantage = PerSample(torch.float64)  # from a group estimator
    token_advantages = PerToken(torch.float64)  # from a per-token estimator
    returns = PerToken(torch.float64)
    loss_weight = PerSample(torch.float64)  # what each token's loss counts for in its optimizer step

    def __init__(self, **fields: Any) -> None:
        if unknown := sorted(fields.keys() - FIELDS.keys()):
            raise ValueError(
                f"{', '.join(unknown)} is not a declared batch field{suggest(unknown[0], FIELDS)}"
            )
        if missing := sorted({"group", "prompt_ids", "response_ids", "reward"} - fields.keys()):
            raise ValueError(f"a batch needs {', '.join(missing)}")
        rows = len(fields["group"])
        self.fields: dict[str, Any] = {}
        for name, field in FIELDS.items():
            if name in fields:
                self.fields[name] = field.check(fields[name], rows, self.fields)
            elif field.default is not None:
                self.fields[name] = field.fill(rows, self.fields)

    def __len__(self) -> int:
        return len(self.group)

    def __contains__(self, name: str) -> bool:
        return name in self.fields

    def __getstate__(self) -> dict[str, Any]:
        return to_arrays(self.fields)

    def __setstate__(self, arrays: dict[str, Any]) -> None:
        self.fields = from_arrays(arrays)

    def replace(self, **fields: Any) -> "Batch":
        return Batch(**self.fields | fields)

    def without(self, *names: str) -> "Batch":
        return Batch(**{name: value for name, value in self.fields.items() if name not in names})

    def fetched(self) -> "Batch":
        """With every list in memory."""
        stored = {name: value for name, value in self.fields.items() if isinstance(value, RemoteRagged)}
        return self.replace(**{name: value.like(value.values) for name, value in stored.items()})

    def select(self, rows: Tensor | Sequence[int]) -> "Batch":
        """The rows at these indices, in that order, or those where a bool `[B]` tensor is true."""
        is_mask = isinstance(rows, Tensor) and rows.dtype == torch.bool
        index = torch.arange(len(self))[torch.as_tensor(rows, dtype=None if is_mask else torch.int64)]
        return Batch(**{name: FIELDS[name].select(value, index) for name, value in self.fields.items()})

    @staticmethod
    def cat(batches: Sequence["Batch"]) -> "Batch":
        names = batches[0].fields.keys()
        for batch in batches:
            if uneven := sorted(names ^ batch.fields.keys()):
                raise ValueError(f"only some of the batches have {', '.join(uneven)}")
        components = {name for batch in batches for name in batch.components}
        padded = [
            batch.fields
            | {"components": dict.fromkeys(components, batch.reward * math.nan) | batch.components}
            for batch in batches
        ]
        return Batch(**{name: FIELDS[name].cat([fields[name] for fields in padded]) for name in names})


def to_arrays(value: Any) -> Any:
    """Fields in a form that pickles quickly: Ray passes an array as a buffer, and a tensor as a file."""
    if isinstance(value, dict):
        return {name: to_arrays(item) for name, item in value.items()}
    if isinstance(value, Ragged) and not isinstance(value, RemoteRagged):
        return value.values.numpy(), value.lengths.numpy()
    return value.numpy() if isinstance(value, Tensor) else value


def from_arrays(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: from_arrays(item) for name, item in value.items()}
    if isinstance(value, tuple):
        return Ragged(*map(from_arrays, value))
    return torch.from_numpy(value.copy()) if isinstance(value, np.ndarray) else value  # Ray's are read-only
