"""Runs one rank's forward and backward passes through Megatron's pipeline schedule.

For each micro-batch, a pass packs the rows into one stream of tokens (`_pack`), runs the layers, turns the
hidden states into log-probs or values (`_output_head`), and computes the loss (`_loss`).
"""

import functools
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.utils import ensure_params_ready, unwrap_model
from torch import Tensor

from megarl.algorithms import actor_loss, critic_loss, load_objective, mtp_loss
from megarl.algorithms.roles import logprob_temperature
from megarl.batch import Batch
from megarl.batch.packing import Packed, pack
from megarl.config import Config
from megarl.config.schema.model import ModelConfig
from megarl.config.schema.trainer import TrainerConfig
from megarl.errors import InputError, LossError
from megarl.models.architecture import OUTPUT, Architecture
from megarl.models.file_checks import check_weights, float32_keys
from megarl.models.hf_config import read_architecture
from megarl.models.role_architecture import role_architecture
from megarl.models.safetensors_files import SafetensorsReader
from megarl.training.device import device, to_device
from megarl.training.image_tokens import ImageTokens
from megarl.training.layout import adjust_layout
from megarl.training.logprobs import logprobs_and_entropy
from megarl.training.mcore.attention import describe_attention, make_stream_params
from megarl.training.mcore.float32_parameters import keep_in_float32
from megarl.training.mcore.megatron_config import MegatronConfigs, find_platform
from megarl.training.mcore.model_chunks import (
    ModelChunk,
    build_chunks,
    drop_fp8_weights,
    init_parallel_groups,
)
from megarl.training.mcore.mtp import embedding_on_last_stage
from megarl.training.mcore.vision import ImageEmbedder
from megarl.training.mcore.weights import load_weights
from megarl.training.pass_result import PassResult, forward_flops, peak_flops


class ModelRunner:
    """One rank of a Megatron model. By itself it serves a frozen model; `Trainer` adds the optimizer."""

    def __init__(
        self, config: Config, role: str, folder: Path, model: ModelConfig, layout: TrainerConfig
    ) -> None:
        self.config = config
        self.role = role
        self.is_critic = role == "critic"
        self.model = role_architecture(config, role, read_architecture(folder, model))
        self.trains_mtp = self.model.mtp is not None and config.actor.mtp_coef > 0
        self.role_config, _ = adjust_layout(role, layout, self.model)
        if torch.distributed.get_rank() == 0:  # the controller never sees the weights of a model on the hub
            check_weights(folder, self.model, model.section)
        self.dtype = getattr(torch, model.dtype)
        self.megatron_configs = MegatronConfigs(
            role, self.role_config, self.model, self.dtype, find_platform()
        )
        init_parallel_groups(
            self.role_config, distributed_timeout_minutes=int(config.cluster.timeout / 60) + 2
        )
        self._seed(0)
        self._peak_flops: list[float] = []
        self._float32_keys = float32_keys(self.model, SafetensorsReader(folder, self.model.quantization))
        if self.is_critic:  # the value head replaces the output layer in the files
            self._float32_keys.discard(OUTPUT)
        self.chunks = self._build_chunks(self.model)
        if self.model.mtp and not self.trains_mtp and self.chunks[-1].post_process:
            self.chunks[-1].mtp_layer.requires_grad_(False)
        load_weights(self.chunks, folder, self.model, critic=self.is_critic)
        self.images: ImageEmbedder | None = None
        if self.model.vision:
            self.images = ImageEmbedder(self.model, folder, model, is_first_stage=self.chunks[0].pre_process)

    def describe(self, *details: str) -> str:
        """Returns a line for the log that says which device, layers and kernels this rank uses."""
        layers = "Transformer Engine" if self.megatron_configs.transformer_engine else "portable"
        recompute: str = self.role_config.recompute
        if recompute == "layers":
            recompute = f"{self.role_config.recompute_layers}-layer"
        extras = {
            "FP8": self.role_config.fp8,
            "fused gradient accumulation": self.megatron_configs.transformer.gradient_accumulation_fusion,
            "DeepEP": self.megatron_configs.transformer.moe_token_dispatcher_type == "flex",
            f"{recompute} recomputation": recompute not in ("none", "auto"),
        }
        attention = describe_attention(self.model, self.role_config, self.megatron_configs.attention)
        basics = [device().type, f"{layers} layers", attention, *details]
        return ", ".join(basics + [name for name, used in extras.items() if used])

    @torch.no_grad()
    def infer(self, microbatches: Sequence[Batch]) -> PassResult:
        """Computes log-probs without a gradient."""
        clamped = [_clamp_token_ids(batch, self.model.vocab) for batch in microbatches]
        return self._run_pass(self.chunks, clamped, train=False)

    def _seed(self, updates: int) -> None:
        # Random state follows from the update count, so a checkpoint restores it under any layout.
        seed = hash((self.config.run.seed, updates, parallel_state.get_data_parallel_rank())) % 2**31
        torch.manual_seed(seed)
        tensor_parallel.model_parallel_cuda_manual_seed(seed)

    def _build_chunks(self, model: Architecture) -> list[ModelChunk]:
        replay = self.role_config.replay_experts
        chunks = build_chunks(self.megatron_configs, model, critic=self.is_critic, replay=replay)
        for chunk in chunks:
            keep_in_float32(chunk, self._float32_keys)
        return [chunk.to(device()) for chunk in chunks]

    def _run_pass(self, chunks: list[Any], microbatches: Sequence[Batch], *, train: bool) -> PassResult:
        if len(self._peak_flops) < 3:  # measure a few times, as other processes can slow one measurement down
            self._peak_flops.append(peak_flops(self.dtype))
        start = time.time()
        runs_mtp = train and self.trains_mtp
        embedding = embedding_on_last_stage(self.chunks, self.model) if runs_mtp else None
        image_tokens = [self._find_image_tokens(batch) for batch in microbatches]
        packs = [
            self._pack(batch, images, read_end=self.is_critic and not train, for_mtp=runs_mtp)
            for batch, images in zip(microbatches, image_tokens, strict=True)
        ]
        flops = sum(forward_flops(packed, self.model, critic=self.is_critic) for packed in packs)
        flops_factor = 1
        if train:  # the backward pass costs two forward passes, or one if the weights are frozen
            flops_factor = 2 if self.role_config.lora_rank else 3
        result = PassResult(
            tokens=sum(len(packed.tokens) for packed in packs) * self.role_config.cp,
            flops=flops * self.role_config.cp * flops_factor,
            peak_flops=max(self._peak_flops) * self.role_config.replica_size,
            start=start,
        )
        # If an auxiliary router loss is switched on, this makes it a mean over tokens.
        tokens = result.tokens * parallel_state.get_data_parallel_world_size()
        self.megatron_configs.transformer.moe_grad_scale_func = lambda: torch.tensor(
            1 / tokens, device=device()
        )

        def forward(
            items: Iterator[tuple[Batch, ImageTokens | None, Packed]], chunk: Any
        ) -> tuple[Tensor, Callable[..., Any]]:
            batch, images, packed = next(items)
            token_ids = to_device(packed.tokens)[None]
            stream = make_stream_params(packed, self.model, self.dtype)
            embeddings = None  # Megatron then looks them up itself
            if self.images and unwrap_model(chunk).pre_process:
                embeddings = self.images.embed(unwrap_model(chunk), token_ids, images, stream)
            output = chunk(
                token_ids,
                position_ids=None,
                attention_mask=None,
                decoder_input=embeddings,
                packed_seq_params=stream,
                output_processor=functools.partial(self._output_head, packed, embedding),
            )
            return output, functools.partial(self._loss, batch, train, result)

        for chunk in chunks:
            chunk.train(train)
        reports = get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=[zip(microbatches, image_tokens, packs, strict=True) for _ in chunks],
            model=chunks,
            num_microbatches=len(packs),
            seq_length=len(packs[0].tokens) * self.role_config.cp,  # unused: stages exchange their shapes
            micro_batch_size=1,
            forward_only=not train,
        )
        for chunk in chunks:
            drop_fp8_weights(chunk)
        # Only the last pipeline stage has reports, and its tensor- and context-parallel ranks all have the
        # same.
        if parallel_state.get_tensor_and_context_parallel_rank() == 0:
            totals = Counter[str]()
            for outputs, sums in reports:
                result.outputs.append(outputs.cpu().numpy())
                totals.update({name: float(value) for name, value in sums.items()})
            result.sums = dict(totals)
        result.seconds = time.time() - start
        return result

    def _find_image_tokens(self, batch: Batch) -> ImageTokens | None:
        if not any(batch.images):
            return None
        if not self.images:
            raise InputError(
                f"the rows have images, but the {self.role}'s model takes none: its family has no vision "
                "tower, its folder has no image processor, or model.processor is null"
            )
        return self.images.find_tokens(batch)

    def _pack(self, batch: Batch, images: ImageTokens | None, *, read_end: bool, for_mtp: bool) -> Packed:
        sequence_parallel_size = self.role_config.tp if self.role_config.uses_sequence_parallel else 1
        return pack(
            batch,
            share_prompts=self.role_config.share_prompts,
            cp_size=self.role_config.cp,
            cp_rank=parallel_state.get_context_parallel_rank(),
            multiple=sequence_parallel_size * 16 if self.role_config.fp8 else sequence_parallel_size,
            read_end=read_end,
            expert_width=self.model.routes_per_token if self.role_config.replay_experts else 0,
            labels=images.labels if images else None,
            for_mtp=for_mtp,
        )

    def _output_head(
        self,
        packed: Packed,
        embedding: Tensor | None,
        hidden_states: Tensor,
        output_layer: Any,
        output_weight: Tensor | None,
        **_: Any,
    ) -> Tensor:
        """Returns `[outputs, 2]` log-probs and entropies, or `[outputs, 1]` values, the same on all ranks.

        If the MTP layer runs, which needs the `embedding`, a third column has its log-probs.
        """
        weight = output_layer.weight if output_weight is None else output_weight
        ensure_params_ready([weight, *output_layer.parameters()])  # as calling the layer would
        if self.is_critic:
            hidden = self._at_outputs(packed, hidden_states)
            local_outputs = torch.nn.functional.linear(
                hidden.float(), weight.float(), output_layer.bias.float()
            )
        else:
            logprobs, entropy = self._logprobs_and_entropy(packed, hidden_states, weight)
            columns = [logprobs, entropy if load_objective(self.config).trains_entropy else entropy.detach()]
            if packed.for_mtp:
                columns.append(self._mtp_logprobs(packed.for_mtp, hidden_states, embedding, weight))
            local_outputs = torch.stack(columns, 1)
        # Every context-parallel rank gets all outputs and computes the whole loss, so that losses over
        # whole sequences need no special case. The gradient flows back through its own tokens alone.
        outputs = local_outputs.new_zeros(packed.num_outputs, local_outputs.shape[1]).index_copy(
            0, to_device(packed.owned_outputs), local_outputs
        )
        cp_group = parallel_state.get_context_parallel_group()
        return tensor_parallel.reduce_from_tensor_model_parallel_region(outputs, cp_group)

    def _at_outputs(self, packed: Packed, hidden_states: Tensor) -> Tensor:
        """Returns the hidden states from which this context-parallel rank computes its outputs."""
        tp_group = parallel_state.get_tensor_model_parallel_group()
        # An actor's ranks each hold a slice of the vocabulary, so their gradients of `hidden` must be summed.
        # A critic's ranks each hold the whole value head, so theirs must not.
        hidden = hidden_states[:, 0]
        if self.role_config.uses_sequence_parallel:
            hidden = tensor_parallel.gather_from_sequence_parallel_region(
                hidden, tensor_parallel_output_grad=not self.is_critic, group=tp_group
            )
        elif not self.is_critic:
            hidden = tensor_parallel.copy_to_tensor_model_parallel_region(hidden, tp_group)
        return hidden.index_select(0, to_device(packed.output_places))

    def _logprobs_and_entropy(
        self, packed: Packed, hidden_states: Tensor, weight: Tensor
    ) -> tuple[Tensor, Tensor]:
        return logprobs_and_entropy(
            self._at_outputs(packed, hidden_states),
            weight.to(self.dtype),
            to_device(packed.targets),
            temperature=logprob_temperature(self.config),
            vocab=self.model.vocab,
            softcap=self.model.logit_softcap,
            group=parallel_state.get_tensor_model_parallel_group(),
        )

    def _mtp_logprobs(
        self, packed: Packed, hidden_states: Tensor, embedding: Tensor | None, weight: Tensor
    ) -> Tensor:
        stream = make_stream_params(packed, self.model, self.dtype)
        mtp_states = self.chunks[-1].mtp_layer(hidden_states.detach(), embedding, stream)
        logprobs, _ = self._logprobs_and_entropy(packed, mtp_states, weight.detach())
        # A row's second token has no token two places before it, and so no loss.
        return logprobs.where(to_device(packed.positions[packed.output_places] >= 0), 0)

    def _loss(
        self, batch: Batch, train: bool, result: PassResult, outputs: Tensor
    ) -> tuple[Tensor, Tensor, Any]:
        """Returns what Megatron expects of a loss function: the loss, a token count and a report."""
        sums: dict[str, Tensor] = {}
        if not train or not len(batch):
            loss = outputs.sum() * 0  # an empty micro-batch still takes part in the backward pass
        elif self.is_critic:
            loss, sums = critic_loss(batch, outputs[:, 0], self.config)
        else:
            try:
                loss, sums = actor_loss(batch, outputs[:, 0], outputs[:, 1], self.config)
            except LossError as error:
                # Raising would leave the other ranks in a collective. NaN has them all skip the step.
                result.loss_error = str(error)
                loss = outputs.sum() * math.nan
        no_token_count = torch.tensor(0, dtype=torch.int)  # the rows' loss weights hold the denominator
        sums = sums | {"loss": loss.detach()}
        if train and self.trains_mtp and len(batch):
            extra_loss, mtp_sums = mtp_loss(batch, outputs[:, 2], self.config)
            loss, sums = loss + extra_loss, sums | mtp_sums
        return loss.clone(), no_token_count, (outputs[:, 0].detach(), sums)


def _clamp_token_ids(batch: Batch, vocab: int) -> Batch:
    """Clamps ids to this model's vocabulary, since the actor's may have more padding ids."""
    lists = {"prompt_ids": batch.prompt_ids, "response_ids": batch.response_ids}
    return batch.replace(**{name: ids.like(ids.values.clamp(max=vocab - 1)) for name, ids in lists.items()})
