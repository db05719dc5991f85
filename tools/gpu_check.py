"""Checks the trainer against transformers on one GPU, and measures it. Needs neither Ray nor SGLang.

    python tools/gpu_check.py [key=value ...]      such as actor.transformer_engine=false

Without a GPU it runs the same steps on a small model. The exit status is 1 if a check fails.
"""

import gc
import resource
import sys
import tempfile
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parent.parent))  # so that it runs from a bare checkout

import torch
import transformers

from megarl.batch import Batch
from megarl.training.device import device
from megarl.training.mcore.attention import describe_attention
from tools.benchmarks import updates

ON_GPU = torch.cuda.is_available()
SMALL = {
    "vocab_size": 1000,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
}
# 2.4 billion parameters: with Adam's state, 43 GB.
LARGE = {
    "vocab_size": 151936,
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "num_hidden_layers": 19,
    "num_attention_heads": 24,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "tie_word_embeddings": True,
}
# Every token goes to every expert, so that rounding cannot change the choice.
EXPERTS = {"num_experts_per_tok": 4, "moe_intermediate_size": 64}
BIASED_EXPERTS = EXPERTS | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
# DeepSeek-V3's own sizes of a head, which decide the kernel.
LATENT = {"num_key_value_heads": 4, "head_dim": 64, "q_lora_rank": 64, "kv_lora_rank": 64}
DELTA_NET = {"full_attention_interval": 2, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {},
    "qwen2": {},
    "qwen3": {},
    "qwen3_moe": EXPERTS | {"num_experts": 4},
    "deepseek_v3": BIASED_EXPERTS | LATENT,
    "glm_moe_dsa": BIASED_EXPERTS | LATENT | {"index_topk": 96},
    "glm4_moe": BIASED_EXPERTS,
    # Sinks, which never go through cuDNN; and heads of 256, which on some GPUs do not. Both have a window.
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 4, "head_dim": 64, "sliding_window": 40},
    "gemma3_text": {"head_dim": 256, "sliding_window": 40, "sliding_window_pattern": 2},
    # On a GPU its linear attention needs megarl[gpu].
    "qwen3_next": EXPERTS | DELTA_NET | {"num_experts": 4},
}
# bfloat16 against float32 transformers: the mean gap in log-probs, and the relative one in gradient norm.
MAX_GAP, MAX_NORM_ERROR = 0.03, 0.03


def padded_backward(model: Any, batch: Batch, rows_at_once: int) -> torch.Tensor:
    """Runs the usual padded pass: every row with its prompt, masked rows included. Returns the log-probs."""
    prompts, responses = (
        torch.stack(ids.rows()).long().to(device()) for ids in (batch.prompt_ids, batch.response_ids)
    )
    weights = (batch.loss_weight * batch.advantage).float().to(device())
    parts = []
    for rows in torch.arange(len(batch)).split(rows_at_once):
        ids = torch.cat([prompts[rows], responses[rows]], dim=1)
        logits = model(ids, logits_to_keep=responses.shape[1] + 1, use_cache=False).logits[:, :-1]
        logprobs = logits.float().log_softmax(-1).gather(2, responses[rows, :, None])[..., 0]
        (-(logprobs * weights[rows, None]).sum()).backward()
        parts.append(logprobs.detach())
    return torch.cat(parts).cpu()


def check_parity(family: str, overrides: list[str]) -> bool:
    shape = SMALL | {"model_type": family, "initializer_range": 0.08} | FAMILIES[family]
    batch = updates.random_rollouts(2, prompt=70, response=33, vocab=SMALL["vocab_size"])
    passed = True
    with tempfile.TemporaryDirectory() as folder:
        # Not reloaded: beside Megatron on a CPU, from_pretrained leaves the rotary frequencies unset.
        model = updates.save_random_model(shape, Path(folder)).float()
        expected = padded_backward(model, batch, rows_at_once=8)
        gradients = [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
        norm = float(torch.nn.utils.get_total_norm(gradients))
        with updates.one_rank(Path(folder), *overrides) as trainer:
            attention = describe_attention(
                trainer.model, trainer.role_config, trainer.megatron_configs.attention
            )
            for savings in (False, True):
                error = abs(updates.update(trainer, batch, savings=savings).grad_norm / norm - 1)
                logprobs = torch.from_numpy(trainer.infer([batch]).outputs[0])
                gap = float((logprobs - expected.flatten()).abs().mean())
                ok = gap < MAX_GAP and error < MAX_NORM_ERROR
                passed &= ok
                mode = "shared prompts" if savings else "plain packing"
                print(
                    f"{'ok' if ok else 'FAILED':<7}{family:<12} {mode:<15} "
                    f"log-prob gap {gap:.4f}, gradient norm off by {error:.2%} ({attention})"
                )
    return passed


def measure(overrides: list[str]) -> None:
    shape: dict[str, Any] = LARGE if ON_GPU else SMALL
    batch = updates.random_rollouts(16 if ON_GPU else 1, prompt=512, response=128, vocab=shape["vocab_size"])
    with tempfile.TemporaryDirectory() as folder:
        model = updates.save_random_model(shape | {"model_type": "llama"}, Path(folder))
        print(
            f"\n{model.num_parameters() / 1e9:.3f} billion parameters, {len(batch)} rows of 512 + 128 tokens"
        )
        baseline = time_transformers(model, batch)
        del model
        gc.collect()
        if ON_GPU:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        with updates.one_rank(Path(folder), *overrides) as trainer:
            seconds, result = updates.best_time(
                lambda: updates.update(trainer, batch, savings=True), repeats=3
            )
            print(f"running on        {trainer.describe()}")
    peak = (
        torch.cuda.max_memory_allocated()
        if ON_GPU
        else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    )
    print(f"padded baseline   {baseline:.3f} s an update")
    print(f"megarl            {seconds:.3f} s an update: {baseline / seconds:.2f}x (H100 target: 3x)")
    print(f"computed tokens   {result.tokens / seconds:,.0f} a second")
    print(f"MFU               {result.flops / result.peak_flops / seconds:.1%} (H100 target: 45%)")
    print(f"peak memory       {peak / 2**30:.1f} GiB")


def time_transformers(model: Any, batch: Batch) -> float:
    """Times an update in plain bfloat16, without master weights, which is the baseline's fastest form."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.0, fused=True)

    def step() -> None:
        optimizer.zero_grad()
        padded_backward(model, batch, rows_at_once=8)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    return updates.best_time(step, repeats=3)[0]


def main() -> int:
    transformers.logging.disable_progress_bar()
    print(f"torch {torch.__version__} on {torch.cuda.get_device_name() if ON_GPU else 'a CPU'}")
    passed = [check_parity(family, sys.argv[1:]) for family in FAMILIES]
    measure(sys.argv[1:])
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
