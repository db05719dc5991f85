import json
import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from megarl.training.kernels import logits_torch
from megarl.training.logprobs import logprobs_and_entropy

ROOT = Path(__file__).parents[2]


def test_temperature_gives_the_values_computed_by_hand():
    logprob, entropy = logprobs_and_entropy(
        torch.ones(1, 1), torch.tensor([[2.0], [0.0]]), torch.tensor([0]), temperature=0.5, vocab=2
    )
    assert (logprob.item(), entropy.item()) == pytest.approx((-0.01815, 0.0901), abs=1e-5)


def test_vocabulary_padding_takes_no_probability():
    logprob, _ = logprobs_and_entropy(
        torch.ones(1, 3), torch.zeros(8, 3), torch.tensor([4]), temperature=1, vocab=5
    )
    assert logprob.item() == pytest.approx(-math.log(5))


def check_against_float64(
    tokens, vocab=300, scale=1, dtype=torch.float32, entropy_too=True, softcap=None, seed=0
):
    torch.manual_seed(seed)
    hidden = (scale * torch.randn(tokens, 6)).to(dtype).requires_grad_()
    weight = torch.randn(vocab + 3, 6).to(dtype).requires_grad_()
    targets, mix = torch.randint(vocab, (tokens,)), torch.randn(2, tokens)
    targets[:1] = vocab - 1
    logits = hidden.double() @ weight[:vocab].double().T
    everything = ((softcap * (logits / softcap).tanh() if softcap else logits) / 0.7).log_softmax(-1)
    expected = everything[range(tokens), targets], -(everything.exp() * everything).sum(-1)
    ours = logprobs_and_entropy(hidden, weight, targets, temperature=0.7, vocab=vocab, softcap=softcap)
    tolerance = 2e-5 * scale if dtype == torch.float32 else 0.08
    close = {"atol": tolerance, "rtol": 1e-4 if dtype == torch.float32 else 0.05, "check_dtype": False}
    torch.testing.assert_close(ours, expected, **close)

    def gradients(logprobs, entropy):
        loss = logprobs * mix[0] + entropy * mix[1] if entropy_too else logprobs * mix[0]
        return torch.autograd.grad(loss.sum(), (hidden, weight))

    torch.testing.assert_close(gradients(*ours), gradients(*expected), **close)


@pytest.mark.parametrize(
    "case",
    [
        {"tokens": 0},
        {"tokens": 1},
        {"scale": 300},
        {"entropy_too": False},
        {"dtype": torch.bfloat16},
        {"softcap": 3.0},
        {},
    ],
)
def test_values_and_gradients_in_slices_equal_float64(monkeypatch, case):
    monkeypatch.setattr(logits_torch, "SLICE_LOGITS", 1)
    check_against_float64(**{"tokens": 23} | case)


def test_the_weights_gradient_is_added_to_main_grad_in_place():
    hidden, weight = torch.randn(5, 4), torch.randn(8, 4, requires_grad=True)

    def backward():
        logprobs_and_entropy(hidden, weight, torch.arange(5), temperature=1, vocab=8)[0].sum().backward()

    backward()
    expected, weight.main_grad = weight.grad + 1, torch.ones(8, 4)
    backward()
    torch.testing.assert_close(weight.main_grad, expected)
    assert weight.grad_added_to_main_grad


def test_the_triton_kernels_equal_float64_under_the_interpreter():
    subprocess.run([sys.executable, "-m", "tests.support.interpreted_head"], cwd=ROOT, check=True)


@pytest.mark.parametrize("capability", [90, 100])
@pytest.mark.parametrize(("logits", "softcap"), [("*bf16", None), ("*fp32", None), ("*bf16", 30.0)])
@pytest.mark.parametrize("name", ["summarise_kernel", "differentiate_kernel"])
def test_the_triton_kernels_compile_for_hopper_and_blackwell(
    monkeypatch, tmp_path, name, logits, softcap, capability
):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    import triton
    from triton.backends.compiler import GPUTarget

    from megarl.training.kernels import logits_triton

    kernel = getattr(logits_triton, name)
    types = {"logits": logits, "targets": "*i64", "tokens": "i32", "columns": "i32", "scale": "fp32"}
    constants = {"SOFTCAP": softcap, "BLOCK": logits_triton.BLOCK}
    types |= dict.fromkeys(constants, "constexpr")
    signature = {argument: types.get(argument, "*fp32") for argument in kernel.arg_names}
    source = triton.compiler.ASTSource(kernel, signature, constants)
    compiled = triton.compile(source, GPUTarget("cuda", capability, 32), {"num_warps": logits_triton.WARPS})
    assert f".target sm_{capability}" in compiled.asm["ptx"] and compiled.asm["cubin"]


def test_an_8b_micro_batch_needs_no_host_sync_and_moves_little():
    moved = json.loads(
        subprocess.check_output([sys.executable, "-m", "tools.benchmarks.head_traffic"], cwd=ROOT)
    )
    logits = 16384 * 151936 / 2 * 2 / 1e9
    assert moved["kernels, GB"] == pytest.approx(3 * logits, rel=0.01)  # read twice, and written once
    assert moved["kernels, GB"] + moved["other operations, GB"] < 30
