"""Computes a row's log-probs with transformers, as the reference for the trainer's."""

from typing import Any

import torch
from torch import Tensor

from megarl.batch import Batch
from megarl.chat.images import open_image


def reference_logprobs(
    model: Any, processor: Any, batch: Batch, row: int, temperature: float = 1.0
) -> Tensor:
    """Returns the log-prob of each token of the response. Only a row with images needs `processor`."""
    prompt, response = batch.prompt_ids.rows()[row].long(), batch.response_ids.rows()[row].long()
    tokens = torch.cat([prompt, response])[None]
    kept = len(response) + 1
    if batch.images[row]:
        logits = _logits_with_images(model, processor, batch, row, tokens, kept)
    else:
        logits = model(tokens, logits_to_keep=kept).logits
    return (logits[0, :-1] / temperature).log_softmax(-1)[range(len(response)), response]


def _logits_with_images(
    model: Any, processor: Any, batch: Batch, row: int, tokens: Tensor, kept: int
) -> Tensor:
    sampled = batch.response_mask.rows()[row]
    in_image = ~torch.nn.functional.pad(sampled, (tokens.shape[1] - len(sampled), 0))
    if spans := batch.image_spans[row]:
        in_image = torch.zeros_like(in_image)
        for start, stop in spans:
            in_image[start:stop] = True
    in_image = in_image & (tokens == model.config.image_token_id)
    images = [open_image(path) for path in batch.images[row]]
    inputs = dict(processor.image_processor(images=[images], return_tensors="pt"))
    if "image_grid_thw" in inputs:
        inputs["mm_token_type_ids"] = in_image.int()
    # transformers takes every placeholder for an image's, so only its embedding layer gets the true ids.
    with model.get_input_embeddings().register_forward_pre_hook(lambda *_: (tokens,)):
        return model(tokens.where(in_image, 0), logits_to_keep=kept, **inputs).logits
