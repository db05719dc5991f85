"""The batch: the table of samples that a step passes from rollout to loss.

- A *row* is one sequence of tokens: a prompt and a response. `[B]` is the shape with one value for each row.
- A *sample*, or *episode*, is one attempt at a prompt. It is usually one row. It is several when an agent
  rewrote or branched its context, so that one sequence cannot hold all of its turns.
- A *group* is all the samples of one prompt. GRPO compares the rewards within it.

A batch never changes. Each stage of a step returns a new one with more fields:

    batch = Batch(group=[0, 0], prompt_ids=[[1], [1]], response_ids=[[5, 2], [7]], reward=[1, 0])
    batch.response_ids.lengths                       # tensor([2, 1])
    batch = batch.replace(advantage=[0.5, -0.5])
    batch.select(batch.reward > 0).advantage         # tensor([0.5])
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from megarl.batch.fields import (
    FIELDS,
    ListPerRow,
    NumberPerRow,
    NumbersByName,
    PerToken,
    TextPerRow,
    TuplePerRow,
)
from megarl.batch.ragged import Ragged
from megarl.batch.remote_fields import RemoteRagged
from megarl.errors import suggest


class Batch:
    """Every field that a batch can hold is declared here. NaN means that a number is unknown.

    A field with a default is in every batch. Any other is absent until a stage sets it: `"values" in batch`.
    """

    # ---- Set by the rollout ----

    # The id of the row's group. A group's rows need not be next to each other.
    group = NumberPerRow(torch.int64)
    # The number of the row's episode within its group. -1 means that the row is a whole episode.
    episode = NumberPerRow(torch.int64, default=-1)
    # The tokens before the response, with the chat template applied.
    prompt_ids = ListPerRow(torch.int32)
    # The tokens that the model sampled, and between its turns any observations, such as tool results.
    response_ids = ListPerRow(torch.int32)
    # The paths of the row's image files, in the order of their placeholders in the prompt and the response.
    images = TuplePerRow[str](default=())
    # Where each image's tokens start and stop in `prompt_ids + response_ids`. A placeholder outside these is
    # an ordinary token. Without spans, the images take all placeholders that were not sampled.
    image_spans = TuplePerRow[tuple[int, int]](default=())
    # The reward as it was returned, before any penalty. NaN if grading failed, or if nothing was graded.
    reward = NumberPerRow(torch.float64)
    # Other named numbers that came with the reward, such as {"accuracy": ...}.
    components = NumbersByName(torch.float64, default={})
    # Whether a length limit ended the response.
    truncated = NumberPerRow(torch.bool, default=False)
    # Whether the response is truncated and ends by repeating itself.
    looping = NumberPerRow(torch.bool, default=False)
    # Whether the environment or agent would have gone on, had `rollout.max_turns` allowed it. Every rollout
    # sets it. It has no default, because a file without it does not say that no episode ran out of turns.
    out_of_turns = NumberPerRow(torch.bool)
    # How many turns the episode had. Each of its rows holds the total. 0 without an environment or agent.
    turns = NumberPerRow(torch.int64, default=0)
    # How many of those turns hit a length limit without ending the episode.
    cut_turns = NumberPerRow(torch.int64, default=0)
    # How many tool calls were read from those turns, and how many could not be. -1 if they were not counted.
    tool_calls = NumberPerRow(torch.int64, default=-1)
    broken_calls = NumberPerRow(torch.int64, default=-1)
    # Whether the environment or the reward function asked not to train on this sample. This is only a
    # request: the decision is `sample_mask`, below.
    mask_sample = NumberPerRow(torch.bool, default=False)
    # The prompt's weight in the loss, from the data set. 0 also marks a prompt that was too long to sample.
    loss_multiplier = NumberPerRow(torch.float64, default=1.0)
    # The version of the weights that sampled the row. If a weight sync interrupted it, the oldest one.
    weight_version = NumberPerRow(torch.int64, default=0)
    # True on the response tokens that the model sampled, and false on observations, which do not train.
    response_mask = PerToken(torch.bool, default=True)
    # The engine's log-prob of each token that it sampled (verl's `rollout_log_probs`).
    logprobs = PerToken(torch.float32, default=math.nan)
    # For routing replay: the experts that the engine chose, flattened from [prompt and response tokens,
    # layers, top k]. -1 where they are unknown.
    routed_experts = ListPerRow(torch.int16)
    # The index of the prompt in its task's data set.
    prompt_index = NumberPerRow(torch.int64, default=-1)
    # The name of the prompt's task. It is empty in a run without `tasks`.
    task = TextPerRow(default="")
    # The prompt's `data_source` column, or else the name of its file. Validation is reported for each.
    data_source = TextPerRow(default="")
    # The prompt and the response as text.
    prompt_text = TextPerRow(default="")
    response_text = TextPerRow(default="")
    # With an environment or agent, the row as a JSON list of messages, which ends with a turn of the model.
    # A row holds only the conversation that its own tokens spell, so this grows no faster than they do.
    messages = TextPerRow(default="")
    # On the row whose last turn is for the reward function to grade, that turn: see `StoredTurn`.
    graded_turn = TextPerRow(default="")
    # Why the reward function or the environment failed, if one did.
    error = TextPerRow(default="")
    # What the reward function returned besides numbers, as a JSON object.
    info = TextPerRow(default="")
    # The prompt's answer and its other columns, as JSON, so that stored rollouts can be graded again.
    ground_truth = TextPerRow(default="")
    extra_info = TextPerRow(default="")

    # ---- Set by forward passes. Rows and tokens that were skipped hold NaN. ----

    # The actor's log-probs before this step's update: the denominator of PPO's ratio.
    old_logprobs = PerToken(torch.float32)
    # The reference model's log-probs, for the KL penalty.
    ref_logprobs = PerToken(torch.float32)
    # The teacher's log-probs, for distillation.
    teacher_logprobs = PerToken(torch.float32)
    # The critic's value of the state before each token.
    values = PerToken(torch.float32)
    # The critic's value of the state after the last token.
    next_value = NumberPerRow(torch.float32)
    # The mean absolute difference between the engine's and the actor's log-probs in this row.
    logprob_gap = NumberPerRow(torch.float64, default=math.nan)

    # ---- Set by masking ----

    # Why the sample is masked, with one bit for each `Reason` in `mask_reasons.py`. 0 if it trains.
    reasons = NumberPerRow(torch.int64)
    # For each of the user's `mask.rules`, by name, whether it masks the row.
    masked_by_rule = NumbersByName(torch.bool)
    # 0 if the sample is masked for any reason, and otherwise its `loss_multiplier`.
    sample_mask = NumberPerRow(torch.float64)
    # Whether the sample counts in the baseline, such as its group's mean reward. A masked sample counts
    # only if `mask.keep_in_baseline` lists all of its reasons.
    votes = NumberPerRow(torch.bool)

    # ---- Set by the advantage estimator, and for the update ----

    # The advantage of all the sample's tokens, from a group estimator such as GRPO.
    advantage = NumberPerRow(torch.float64)
    # An advantage for each token, from a per-token estimator such as GAE.
    token_advantages = PerToken(torch.float64)
    # The targets of the critic's value loss.
    returns = PerToken(torch.float64)
    # For sequence-level importance sampling: the episode's mean of `old_logprobs` minus `logprobs`.
    episode_log_ratio = NumberPerRow(torch.float64)
    # The factor on each of the row's token losses. It combines `sample_mask` with the loss aggregation,
    # so that the ranks only have to add up.
    loss_weight = NumberPerRow(torch.float64)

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
        return _to_arrays(self.fields)

    def __setstate__(self, arrays: dict[str, Any]) -> None:
        self.fields = _from_arrays(arrays)

    def replace(self, **fields: Any) -> "Batch":
        return Batch(**self.fields | fields)

    def without(self, *names: str) -> "Batch":
        return Batch(**{name: value for name, value in self.fields.items() if name not in names})

    def fetched(self) -> "Batch":
        """Returns the batch with all remote per-token fields fetched from the object store."""
        remote = {name: value for name, value in self.fields.items() if isinstance(value, RemoteRagged)}
        return self.replace(**{name: value.like(value.values) for name, value in remote.items()})

    def select(self, rows: Tensor | Sequence[int]) -> "Batch":
        """Returns the rows at these indices, in that order, or those where a bool tensor is true."""
        is_mask = isinstance(rows, Tensor) and rows.dtype == torch.bool
        index = torch.arange(len(self))[torch.as_tensor(rows, dtype=None if is_mask else torch.int64)]
        return Batch(**{name: FIELDS[name].select(value, index) for name, value in self.fields.items()})

    @staticmethod
    def cat(batches: Sequence["Batch"]) -> "Batch":
        names = batches[0].fields.keys()
        for batch in batches:
            if uneven := sorted(names ^ batch.fields.keys()):
                raise ValueError(f"only some of the batches have {', '.join(uneven)}")
        # Different groups may have different reward components. The missing ones are filled with NaN.
        components = {name for batch in batches for name in batch.components}
        padded = []
        for batch in batches:
            all_nan = dict.fromkeys(components, batch.reward * math.nan)
            padded.append(batch.fields | {"components": all_nan | batch.components})
        return Batch(**{name: FIELDS[name].cat([fields[name] for fields in padded]) for name in names})


def _to_arrays(value: Any) -> Any:
    """Converts tensors to NumPy for pickling. Ray passes an array as a buffer, but serialises a tensor."""
    if isinstance(value, dict):
        return {name: _to_arrays(item) for name, item in value.items()}
    if isinstance(value, Ragged) and not isinstance(value, RemoteRagged):
        return value.values.numpy(), value.lengths.numpy()
    return value.numpy() if isinstance(value, Tensor) else value


def _from_arrays(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _from_arrays(item) for name, item in value.items()}
    if isinstance(value, tuple):
        return Ragged(*map(_from_arrays, value))
    if isinstance(value, np.ndarray):
        return torch.from_numpy(value.copy())  # arrays from Ray are read-only
    return value
