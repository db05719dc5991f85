"""Times a step's products with the weight matrices alone, at the step's own shapes, for a dense model.

Attention's own products are left out, and so is all that the step computes twice.
"""

import collections
import functools
import statistics
import time
from collections.abc import Callable

import torch
import transformers
from torch import Tensor

from megarl.batch import Batch
from megarl.engines.cpu.linear import linear


class Products:
    def __init__(self, model_path: str, dtype: torch.dtype) -> None:
        config = transformers.AutoConfig.from_pretrained(model_path)
        width, mlp = config.hidden_size, config.intermediate_size
        queries = config.num_attention_heads * config.head_dim
        keys = config.num_key_value_heads * config.head_dim
        shapes = [(queries + 2 * keys, width), (width, queries), (2 * mlp, width), (width, mlp)]
        # Each layer has its own matrices, so that they come from memory and not from a cache.
        self._layers = [torch.full(shape, 0.01, dtype=dtype) for shape in shapes * config.num_hidden_layers]
        self._head = torch.full((config.vocab_size, width), 0.01, dtype=dtype)
        self._decode_seconds: dict[int, float] = {}  # by the number of running responses

    def rollout_seconds(self, batch: Batch) -> float:
        """Each distinct prefix of the prompts is computed once, and a response decodes until it ends."""
        prompts = {tuple(prompt.tolist()) for prompt in batch.prompt_ids.rows()}
        prefixes = {prompt[: end + 1] for prompt in prompts for end in range(len(prompt))}
        seconds = _pass_seconds(self._layers, len(prefixes)) + _pass_seconds([self._head], len(prompts))
        lengths = batch.response_ids.lengths
        # The prefill gives each response's first token.
        running = collections.Counter(int((lengths > done).sum()) for done in range(1, int(lengths.max())))
        return seconds + sum(steps * self.decode_seconds(rows) for rows, steps in running.items())

    def decode_seconds(self, rows: int) -> float:
        """One decoding step, with the engine's own product, which is faster than torch's."""
        if rows not in self._decode_seconds:
            weights = [*self._layers, self._head]
            inputs = {weight.shape[1]: weight.new_ones(rows, weight.shape[1]) for weight in weights}

            def decode() -> None:
                for weight in weights:
                    linear(inputs[weight.shape[1]], weight)

            self._decode_seconds[rows] = statistics.median(_seconds(decode) for _ in range(5))
        return self._decode_seconds[rows]

    def update_seconds(self, tokens: int, outputs: int) -> float:
        """A forward and a backward pass over `tokens`, of which `outputs` reach the output head."""
        train = functools.partial(_pass_seconds, backward=True)
        return train(self._layers, tokens) + train([self._head], outputs)


def _pass_seconds(weights: list[Tensor], rows: int, *, backward: bool = False) -> float:
    """Results go to memory that is already there, so that allocating it is not counted."""
    buffers = {
        weight.shape: (weight.new_ones(rows, weight.shape[1]), weight.new_ones(rows, len(weight)), weight + 0)
        for weight in weights
    }
    input_gradients = {shape: inputs.clone() for shape, (inputs, _, _) in buffers.items()}

    def multiply() -> None:
        for weight in weights:
            inputs, outputs, weight_gradient = buffers[weight.shape]
            torch.mm(inputs, weight.T, out=outputs)
            if backward:
                torch.mm(outputs, weight, out=input_gradients[weight.shape])
                torch.mm(outputs.T, inputs, out=weight_gradient)

    return _seconds(multiply)


def _seconds(work: Callable[[], None]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start
