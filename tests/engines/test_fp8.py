import pytest
import torch

from megarl.config import load_config
from megarl.engines.fp8 import quantize, quantize_weights


@pytest.mark.parametrize("shape", [(128, 128), (300, 129), (1, 5)])
def test_each_block_is_scaled_by_its_own_largest_weight(shape):
    torch.manual_seed(0)
    matrix = (torch.randn(shape) * torch.logspace(-6, 3, shape[0])[:, None]).bfloat16()
    values, scales = quantize(matrix)
    assert values.shape == shape and values.dtype == torch.float8_e4m3fn
    for row, rows in enumerate(zip(matrix.float().split(128), values.float().split(128), strict=True)):
        for column, (block, held) in enumerate(zip(*(part.split(128, 1) for part in rows), strict=True)):
            scale = float(scales[row, column])
            assert held.abs().max() == 448
            # Half a step: of three bits after the leading one, or of the smallest number.
            torch.testing.assert_close(held * scale, block, rtol=2**-4, atol=2**-10 * scale)


def test_a_block_of_zeros_stays_zero():
    values, scales = quantize(torch.zeros(4, 4))
    assert (values.float() * scales).tolist() == [[0] * 4] * 4


def test_only_projections_are_quantised_and_stacked_experts_go_one_by_one():
    kept = ["lm_head.weight", "l.mlp.gate.weight", "l.self_attn.q_proj.bias", "l.self_attn.kv_b_proj.weight"]
    stacked = torch.arange(1.0, 5).view(2, 2, 1)
    sent = quantize_weights(dict.fromkeys(kept, torch.ones(2, 2)) | {"l.mlp.experts.gate_up_proj": stacked})
    assert all(sent.pop(name).dtype == torch.float32 for name in kept)
    names = [f"l.mlp.experts.{expert}.{part}_proj.weight" for expert in (0, 1) for part in ("gate", "up")]
    held = [float(sent.pop(name).float() * sent.pop(f"{name}_scale_inv")) for name in names]
    assert held == pytest.approx([1, 2, 3, 4]) and not sent


def test_fp8_engines_get_importance_sampling_unless_the_config_says_otherwise():
    def cap(*settings):
        return load_config(None, list(settings)).algorithm.importance_cap

    assert (cap(), cap("rollout.quantization=fp8")) == (None, 2)
    assert cap("rollout.quantization=fp8", "algorithm.importance_cap=5") == 5
    assert cap("rollout.quantization=fp8", "algorithm.importance_cap=null") is None  # as older runs stored it
