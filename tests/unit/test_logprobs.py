import math

import pytest
import torch

from megarl.training import logprobs
from megarl.training.logprobs import logprobs_and_entropy


def test_temperature_by_hand():
    logprob, entropy = logprobs_and_entropy(
        torch.ones(1, 1), torch.tensor([[2.0], [0.0]]), torch.tensor([0]), temperature=0.5, vocab=2
    )
    assert (logprob.item(), entropy.item()) == pytest.approx((-0.01815, 0.0901), abs=1e-5)


def test_vocabulary_padding_takes_no_probability():
    logprob, _ = logprobs_and_entropy(
        torch.ones(1, 3), torch.zeros(8, 3), torch.tensor([4]), temperature=1, vocab=5
    )
    assert logprob.item() == pytest.approx(-math.log(5))


@pytest.mark.parametrize("tokens", [0, 1, 23])
def test_values_and_gradients_in_chunks_equal_plain_autograd(monkeypatch, tokens):
    monkeypatch.setattr(logprobs, "CHUNK_LOGITS", 50)
    torch.manual_seed(0)
    hidden, weight = torch.randn(tokens, 6, requires_grad=True), torch.randn(16, 6, requires_grad=True)
    targets, mix = torch.randint(13, (tokens,)), torch.randn(2, tokens)
    everything = (hidden.double() @ weight[:13].double().T / 0.7).log_softmax(-1)
    expected = torch.stack(
        [everything[range(tokens), targets], -(everything.exp() * everything).sum(-1)]
    ).float()
    ours = torch.stack(logprobs_and_entropy(hidden, weight, targets, temperature=0.7, vocab=13))
    torch.testing.assert_close(ours, expected)
    gradients = (torch.autograd.grad((result * mix).sum(), (hidden, weight)) for result in (ours, expected))
    torch.testing.assert_close(*gradients, atol=2e-5, rtol=1e-4)
