"""Checks the trainer's passes over images, by comparing a tiny Qwen3-VL with transformers on the CPU."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from PIL import Image

from megarl.batch import Batch
from megarl.chat.images import ImageStore
from megarl.chat.processor import load_processor
from megarl.checks.doctor import tiny_inputs
from megarl.checks.doctor.child import in_new_processes
from megarl.checks.finding import require_below
from megarl.checks.reference import reference_logprobs
from megarl.config import Config, load_config
from megarl.training.device import backend, device

_IMAGE_TOKEN = tiny_inputs.VOCAB  # which no random token is
_IMAGE_SIZE = (192, 256)
_IMAGE_TOKENS = 6 * 8  # each for a square of 32 pixels
_TOWER = {"depth": 2, "hidden_size": 128, "intermediate_size": 128, "num_heads": 2, "out_hidden_size": 256}
_TEXT = {name: value for name, value in tiny_inputs.DENSE.items() if name != "model_type"}
_SHAPE = {
    "text_config": _TEXT | {"vocab_size": _IMAGE_TOKEN + 1},
    "vision_config": _TOWER | {"deepstack_visual_indexes": [0], "initializer_range": 0.05},
    "image_token_id": _IMAGE_TOKEN,
}
_LIMIT = 0.05


def images(config: Config, folder: Path) -> str:
    model = save_model(folder / "model")
    batch = rollouts(folder / "images")
    processor = load_processor(folder / "model", {})
    logprobs = [reference_logprobs(model, processor, batch, row) for row in range(len(batch))]
    (-batch.loss_weight * batch.advantage * torch.stack(logprobs).sum(1)).sum().backward()
    expected = torch.cat(logprobs).detach().numpy()
    norm = float(torch.nn.utils.get_total_norm([parameter.grad for parameter in model.parameters()]))

    found, found_norm = in_new_processes(1, _on_rank, folder, batch)
    errors = {
        "log-prob error": max(float(np.abs(outputs - expected).mean()) for outputs in found),
        "gradient norm error": abs(found_norm / norm - 1),
    }
    return require_below(_LIMIT, errors)


def save_model(folder: Path) -> Any:
    """Saves a random Qwen3-VL with its processor, and returns transformers' model."""
    import transformers

    transformers.set_seed(0)
    config = transformers.AutoConfig.for_model("qwen3_vl", **_SHAPE)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    model.save_pretrained(folder)
    sizes: dict[str, Any] = {"patch_size": 16, "size": {"shortest_edge": 2**10, "longest_edge": 2**20}}
    processor = transformers.Qwen3VLProcessor(
        transformers.Qwen2VLImageProcessor(**sizes),
        tiny_inputs.tokenizer(),
        transformers.Qwen3VLVideoProcessor(**sizes),
    )
    processor.save_pretrained(folder)
    return model


def rollouts(folder: Path) -> Batch:
    """Returns two groups whose prompts begin with an image each, ready for an update."""
    batch = tiny_inputs.rollouts()
    random = np.random.default_rng(0)
    pixels = random.integers(0, 256, (2, *_IMAGE_SIZE, 3), np.uint8)
    paths = [ImageStore(folder).add(Image.fromarray(image)) for image in pixels]
    return batch.replace(
        prompt_ids=[[_IMAGE_TOKEN] * _IMAGE_TOKENS + prompt for prompt in batch.prompt_ids.tolist()],
        images=[[paths[group]] for group in batch.group.tolist()],
    )


def _on_rank(rank: int, folder: Path, batch: Batch) -> tuple[list[np.ndarray], float]:
    """Returns the log-probs of three passes, and the gradient norm of the last, in which the tower trains."""
    from megarl.training.mcore.model_runner import parallel_state
    from megarl.training.mcore.trainer import Trainer

    torch.get_device_module(device()).set_device(rank)
    dist.init_process_group(
        backend(), store=dist.FileStore(str(folder / "rendezvous"), 1), rank=0, world_size=1
    )
    frozen = Trainer(load_config(None, []), "actor", folder / "model")
    results = [frozen.infer([batch]), frozen.infer([batch])]  # the second reads features from host memory
    parallel_state.destroy_model_parallel()
    settings = ["model.train_vision=true", "actor.recompute=full"]
    results.append(Trainer(load_config(None, settings), "actor", folder / "model").update([batch], 0.0))
    dist.destroy_process_group()
    return [result.outputs[0] for result in results], results[-1].grad_norm
