"""SGLang's own model runner, for one model after another: a whole server takes a minute to start.

There is no scheduler, and weights arrive by a call instead of a broadcast. All else is a server's code.
"""

import asyncio
import os
from array import array

from megarl.engines.launcher import prepare_imports

prepare_imports()

import torch  # noqa: E402
from sglang.benchmark import one_batch  # noqa: E402
from sglang.srt import runtime_context  # noqa: E402
from sglang.srt.distributed import parallel_state  # noqa: E402
from sglang.srt.managers import mm_schedule, multimodal_processor  # noqa: E402
from sglang.srt.managers.schedule_batch import MultimodalInputs  # noqa: E402
from sglang.srt.models.registry import ModelRegistry  # noqa: E402
from sglang.srt.server_args import PortArgs, prepare_server_args  # noqa: E402
from sglang.srt.state_capturer.routed_experts import get_global_experts_capturer  # noqa: E402
from sglang.srt.utils.hf_transformers_utils import get_processor  # noqa: E402
from sglang.srt.weight_sync.tensor_bucket import FlattenedTensorBucket  # noqa: E402

from megarl.sync.loader import apply_delta  # noqa: E402


class Runner:
    _runner = None

    def start(self, args, env):
        self._runner = None
        parallel_state.destroy_model_parallel()
        parallel_state.destroy_distributed_environment()
        runtime_context.reset_context()
        os.environ.update(env)
        if package := env.get("SGLANG_EXTERNAL_MODEL_PACKAGE"):  # SGLang reads it only when it is imported
            ModelRegistry.register(package, overwrite=True, strict=True)
        server = prepare_server_args(args)
        runtime_context.publish(
            server, role="scheduler", ranks=runtime_context.SpawnRanks(world_rank=0, gpu_id=0)
        )
        one_batch._init_process_global_configs()
        self._runner = one_batch.load_model(server, PortArgs.init_new(server), 0, 0)[0].torch_runner
        if package := env.get("SGLANG_EXTERNAL_MM_PROCESSOR_PACKAGE"):
            multimodal_processor.import_processors(package, overwrite=True)
            hf_config, hf_processor = self._runner.model_config.hf_config, get_processor(server.model_path)
            self._processor = multimodal_processor.get_mm_processor(
                hf_config, server, hf_processor, "default"
            )
            mm_schedule.init_mm_embedding_cache(0)

    def _with_images(self, row, image_data):
        """Returns the ids and the images' inputs, as the scheduler would hold them."""
        if not image_data:
            return row, None
        output = asyncio.run(self._processor.process_mm_data_async(image_data=image_data, input_text=row))
        inputs = MultimodalInputs.from_processor_output(output)
        return list(self._runner.model.pad_input_ids(array("q", row), inputs)), inputs

    def sync(self, messages):
        updater = self._runner.weight_updater
        updater.begin_weight_update()
        for manifest, flat in messages:
            bucket = FlattenedTensorBucket.empty(**manifest, device="cpu")
            bucket.get_flattened_tensor().copy_(flat)
            succeeded, message = updater.load_weights_from_distributed(bucket.reconstruct_tensors())
            assert succeeded, message
        updater.end_weight_update(run_post_load=False)

    def sync_delta(self, messages):
        updater = self._runner.weight_updater
        updater.begin_weight_update()
        checksums = [apply_delta(self._runner.model, *message).tolist() for message in messages]
        updater.end_weight_update(run_post_load=False)
        return checksums

    def tensors(self):
        """Returns the model's parameters, and what MLA and the zero-centred norms derive from them."""
        model = self._runner.model
        derived = {
            f"{prefix}.{name}": getattr(module, name)
            for prefix, module in model.named_modules()
            for name in ("w_kc", "w_vc", "gemma_weight")
            if getattr(module, name, None) is not None
        }
        return {
            name: tensor.detach().float()
            for name, tensor in (dict(model.named_parameters()) | derived).items()
        }

    def fp8_tensors(self):
        """Returns the FP8 parameters, dequantised by SGLang's own function."""
        from sglang.srt.layers.quantization.fp8_utils import block_quant_dequant

        held = dict(self._runner.model.named_parameters())
        return {
            name: block_quant_dequant(values.data, held[f"{name}_scale_inv"].data, [128, 128], torch.float32)
            for name, values in held.items()
            if values.dtype == torch.float8_e4m3fn
        }

    def score(self, rows, cached, decoded, image_data=None):
        """The log-probs of all tokens after each of a row's last `decoded` + 1 positions, and its experts.

        The first `cached` tokens go in one pass, the last `decoded` one by one, and the rest in between.
        """
        runner = self._runner
        runner.req_to_token_pool.clear()
        runner.token_to_kv_pool_allocator.clear()
        rows, images = zip(*map(self._with_images, rows, image_data or [None] * len(rows)), strict=True)
        requests = one_batch.prepare_synthetic_inputs_for_latency_test(0, 0, [row[:cached] for row in rows])
        for request, inputs in zip(requests, images, strict=True):
            request.multimodal_inputs = inputs
        one_batch.extend(requests, runner)
        for request, row in zip(requests, rows, strict=True):
            request.full_untruncated_fill_ids = request.origin_input_ids = array("q", row[:-decoded])
            request.prefix_len, request.extend_end = cached, len(row) - decoded
        _, logits, batch = one_batch.extend(requests, runner)
        logprobs = [logits.float().log_softmax(-1)]
        for tokens in torch.tensor([row[-decoded:] for row in rows]).T:
            logprobs.append(one_batch.decode(tokens, batch, runner)[1].float().log_softmax(-1))
        capturer, pool = get_global_experts_capturer(), runner.req_to_token_pool
        slots = zip(batch.req_pool_indices.tolist(), rows, strict=True)
        experts = [capturer.get_topk(slot, len(row) + 1, pool) for slot, row in slots] if capturer else None
        return torch.stack(logprobs, dim=1), experts
