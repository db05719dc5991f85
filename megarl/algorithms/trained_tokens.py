"""The tokens of a micro-batch that a loss is computed on."""

import torch
from torch import Tensor

from megarl.batch import Batch, Ragged


def mean_over_rows(values: Tensor, row: Tensor) -> Tensor:
    """Gives each token the mean of `values` over the tokens of its row."""
    counts = row.bincount()
    sums = counts.new_zeros(len(counts), dtype=torch.float64).index_add(0, row, values.double())
    return (sums[row] / counts[row]).to(values.dtype)


class TrainedTokens:
    """The sampled tokens of the rows whose loss weight is not 0, as flat tensors on the model's device.

    Other tokens are dropped, not multiplied by 0, so that a NaN among them reaches no sum or gradient.
    """

    def __init__(self, batch: Batch, output: Tensor) -> None:
        """`output` is one of the model's outputs, with an entry for each sampled token of the batch."""
        mask = batch.response_mask
        sampled = mask.values.nonzero().flatten()
        if output.shape != sampled.shape:
            raise ValueError(f"expected outputs for {len(sampled)} tokens, not {list(output.shape)}")
        row = mask.spread(torch.arange(len(batch)))[sampled]
        kept = (batch.loss_weight[row] > 0).nonzero().flatten()
        self.batch = batch
        self.row = row[kept]  # the row that each token belongs to
        self.logged_sums: dict[str, Tensor] = {}
        self._positions = sampled[kept]
        self._output = output
        self._kept = kept.to(output.device) if len(kept) < len(sampled) else None

    def select(self, output: Tensor) -> Tensor:
        """These tokens' entries of one of the model's outputs."""
        return output if self._kept is None else output[self._kept]

    def per_token(self, field: Ragged) -> Tensor:
        """These tokens' entries of a per-token field, such as `batch.old_logprobs`."""
        return field.values[self._positions].to(self._output)

    def per_row(self, field: Tensor) -> Tensor:
        """Gives each token its row's entry of a `[B]` field, such as `batch.advantage`."""
        return field[self.row].to(self._output)

    def log(self, name: str, values: Tensor) -> None:
        """Reports the mean of these per-token values as the metric `actor/NAME` or `critic/NAME`."""
        self.logged_sums[name] = values.detach().sum(dtype=self._output.dtype)

    def weighted_sum(self, losses: Tensor) -> Tensor:
        """The micro-batch's share of the step's loss. The loss weights already hold the denominator."""
        return (self.per_row(self.batch.loss_weight) * losses).sum()
