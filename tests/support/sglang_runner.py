"""SGLang's own model runner, for one model after another: a whole server takes a minute to start.

There is no scheduler, and weights arrive by a call instead of a broadcast. All else is a server's code.
"""

import os
from array import array

from megarl.engines.launcher import prepare_imports

prepare_imports()

import torch  # noqa: E402
from sglang.benchmark import one_batch  # noqa: E402
from sglang.srt import runtime_context  # noqa: E402
from sglang.srt.distributed import parallel_state  # noqa: E402
from sglang.srt.server_args import PortArgs, prepare_server_args  # noqa: E402
from sglang.srt.state_capturer.routed_experts import get_global_experts_capturer  # noqa: E402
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
        server = prepare_server_args(args)
        runtime_context.publish(
            server, role="scheduler", ranks=runtime_context.SpawnRanks(world_rank=0, gpu_id=0)
        )
        one_batch._init_process_global_configs()
        self._runner = one_batch.load_model(server, PortArgs.init_new(server), 0, 0)[0].torch_runner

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

    def score(self, rows, cached, decoded):
        """The log-probs of all tokens after each of a row's last `decoded` + 1 positions, and its experts.

        The first `cached` tokens go in one pass, the last `decoded` one by one, and the rest in between.
        """
        runner = self._runner
        runner.req_to_token_pool.clear()
        runner.token_to_kv_pool_allocator.clear()
        requests = one_batch.prepare_synthetic_inputs_for_latency_test(0, 0, [row[:cached] for row in rows])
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
