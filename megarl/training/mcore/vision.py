"""Puts images' features into the first model chunk: in place of embeddings, and after deepstack's layers.

Every rank of the first pipeline stage holds the whole tower, and runs it only on the images of which it has
tokens. So sequence and context parallelism divide the images, and need no communication for them.
"""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from megatron.core import parallel_state
from torch import Tensor

from megarl.batch import Batch
from megarl.config.schema.model import ModelConfig
from megarl.models.architecture import Architecture
from megarl.models.vision.image_reader import ImageReader
from megarl.models.vision.vision import Vision
from megarl.training.device import to_device
from megarl.training.image_tokens import FEATURE, IMAGE, ImageTokens
from megarl.training.mcore.attention import DeepstackFeatures, PackedStreamParams
from megarl.training.towers import FrozenTower, build_tower


def add_vision(chunk: Any, vision: Vision) -> None:
    """Adds deepstack's hooks to the first chunk, and the tower if it trains."""
    for number, layer in enumerate(chunk.decoder.layers[: vision.deepstack]):
        layer.register_forward_hook(functools.partial(_add_deepstack, number), with_kwargs=True)
    if not vision.trained:
        return
    # Under the embedding, DDP takes its parameters for the first that a forward pass needs, as they are.
    tower = chunk.embedding.tower = build_tower(vision, chunk.config.params_dtype)
    for parameter in tower.parameters():
        parameter.sum_gradients_across_tp_domain = True  # type: ignore[attr-defined]
    if chunk.config.recompute_granularity:
        modules: list[Any] = list(tower.values())
        for module in modules:
            if hasattr(module, "gradient_checkpointing_enable"):
                module.main_input_name = "pixel_values"  # or it would look for token embeddings, and warn
                module.gradient_checkpointing_enable({"use_reentrant": False})


@dataclass(frozen=True)
class _LocalImages:
    """The images of which this rank has tokens."""

    paths: list[str]
    counts: list[int]
    places: Tensor  # those tokens' indices in the rank's hidden states
    features: Tensor  # for each place, its index in the features of all these images

    @staticmethod
    def of(images: ImageTokens | None, labels: Tensor | None) -> "_LocalImages":
        if images is None or labels is None:
            return _LocalImages([], [], torch.arange(0), torch.arange(0))
        places = (labels[:, IMAGE] >= 0).nonzero().flatten()
        numbers, of_place = labels[places, IMAGE].unique(return_inverse=True)
        counts = torch.tensor(images.counts, dtype=torch.int64)[numbers]
        features = (counts.cumsum(0) - counts)[of_place] + labels[places, FEATURE]
        return _LocalImages([images.paths[n] for n in numbers.tolist()], counts.tolist(), places, features)


class ImageEmbedder:
    """Computes the first chunk's input in a model that takes images."""

    def __init__(
        self, model: Architecture, folder: Path, settings: ModelConfig, *, is_first_stage: bool
    ) -> None:
        assert model.vision
        self._vision = model.vision
        self._reader = ImageReader(model.vision, folder, settings)
        self.frozen_tower: FrozenTower | None = None
        if is_first_stage and not model.vision.trained:
            self.frozen_tower = FrozenTower(model, self._reader, folder, getattr(torch, settings.dtype))

    def find_tokens(self, batch: Batch) -> ImageTokens:
        paths = dict.fromkeys(path for of_row in batch.images for path in of_row)
        return ImageTokens.of(
            batch, self._vision.image_token, {path: self._reader.layout(path) for path in paths}
        )

    def embed(
        self, chunk: Any, tokens: Tensor, images: ImageTokens | None, stream: PackedStreamParams
    ) -> Tensor:
        """Returns the embeddings with the images' features in them, and puts deepstack's into `stream`."""
        embeddings = chunk.embedding(tokens, None)
        tp_group = parallel_state.get_tensor_model_parallel_group()
        labels = stream.packed.labels
        if labels is not None and chunk.config.sequence_parallel:
            labels = labels.chunk(tp_group.size())[tp_group.rank()]
        local = _LocalImages.of(images, labels)
        features = self._features(chunk, local)
        if features is None:
            return embeddings
        if features.requires_grad and not chunk.config.sequence_parallel:
            # Each tensor-parallel rank then has the whole gradient. Summing equal shares of it keeps their
            # towers the same, although a GPU's kernels round differently each time.
            features.register_hook(lambda gradient: gradient / tp_group.size())
        features = features.index_select(0, to_device(local.features)).to(embeddings.dtype)
        places = to_device(local.places)
        if self._vision.deepstack:
            gradients: dict[int, Tensor] | None = {} if features.requires_grad else None
            stream.deepstack = DeepstackFeatures(places, features[:, 1:].detach(), gradients)
            if gradients is not None:
                embeddings = _ReturnDeepstackGradients.apply(embeddings, features[:, 1:], gradients)
        return embeddings.index_copy(0, places, features[:, :1])

    def _features(self, chunk: Any, local: _LocalImages) -> Tensor | None:
        if self.frozen_tower:
            return self.frozen_tower.features(local.paths, local.counts) if local.paths else None
        if not local.paths and not chunk.training:
            return None
        # DDP waits for a gradient of every parameter, on every rank. A blank image gives each a zero.
        inputs = [self._reader.read(path) for path in local.paths] or [self._vision.smallest_image()]
        return self._vision.encode(chunk.embedding.tower, inputs, to_device)


def _add_deepstack(number: int, _layer: Any, _args: Any, kwargs: dict[str, Any], output: Any) -> Any:
    deepstack: DeepstackFeatures | None = kwargs["packed_seq_params"].deepstack
    if deepstack is None:
        return output
    places, features, gradients = deepstack
    hidden = output[0].index_add(0, places, features[:, number, None])
    if gradients is not None and hidden.requires_grad:
        hidden.register_hook(lambda gradient: gradients.update({number: gradient.index_select(0, places)}))
    return hidden, *output[1:]


class _ReturnDeepstackGradients(torch.autograd.Function):
    """Passes the embeddings through. When their gradient arrives, it gives deepstack's features theirs.

    A recomputed layer has a backward pass of its own. If the features were in that graph, each such layer
    would run the tower's backward pass again. So the layers get them detached, and note their gradients.
    """

    @staticmethod
    def forward(ctx: Any, embeddings: Tensor, _features: Tensor, gradients: dict[int, Tensor]) -> Tensor:
        ctx.gradients = gradients
        return embeddings.view_as(embeddings)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        return gradient, torch.cat([ctx.gradients.pop(number) for number in sorted(ctx.gradients)], 1), None
