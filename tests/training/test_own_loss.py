"""Masked importance sampling and a user's loss, on real Megatron ranks."""

import pytest
import torch

from megarl.algorithms import add_advantages
from megarl.config import load_config
from megarl.controller.runs import train
from megarl.controller.trainer_group import StreamedUpdate
from megarl.errors import LossError
from megarl.runs.checkpoints import checkpoints_by_step
from tests.support import tiny_models
from tests.support.workers import ON_CPU, layout_keys, weights_of

pytestmark = pytest.mark.workers

LOSSES = """
calls = 0

def with_entropy(tokens, config, bonus):
    tokens.log("gap", (tokens.old_logprobs - tokens.engine_logprobs).abs())
    return -tokens.advantages * tokens.logprobs - bonus * tokens.entropy

def fails_later(tokens, config, after=0):
    global calls
    calls += 1
    return -tokens.logprobs * [1][calls > after]
"""


@pytest.fixture
def losses(tmp_path):
    (tmp_path / "losses.py").write_text(LOSSES)
    return tmp_path / "losses.py"


@pytest.mark.parametrize(
    ("level", "layout"), [("token", "tp=2 pp=2"), ("sequence", "cp=2 dp=2"), ("sequence", "")]
)
def test_the_whole_and_the_streamed_update_equal_a_plain_loop(
    ranks, model_folder, batch, losses, level, layout
):
    model = tiny_models.load_model(model_folder("llama")).double()
    algorithm = f"loss: '{losses}:with_entropy', loss_kwargs: {{bonus: 0.3}}, importance_level: {level}"
    settings = [f"algorithm={{{algorithm}, importance: mask, importance_floor: 0.9, importance_cap: 1.2}}"]
    settings += layout_keys(f"{layout} max_tokens_per_microbatch=24 lr=0")
    actor = ranks.start(model_folder("llama"), *settings)
    batch = add_advantages(batch, actor.config)

    generator = torch.Generator().manual_seed(0)
    engine, loss, denominator, gaps, is_masked = [], 0, 0, [], []
    for row, (prompt, response, sampled) in enumerate(tiny_models.rows(batch)):
        noise = 0.4 * torch.randn(len(response), generator=generator, dtype=torch.float64)
        if not (batch.sample_mask[row] and any(sampled)):
            engine.append(noise)
            continue
        distribution = (
            model(torch.tensor([[*prompt, *response]])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
        )
        logprobs = distribution[range(len(response)), response]
        entropy = -(distribution.exp() * distribution).sum(-1)
        engine.append(logprobs.detach() - noise)
        for token in sampled.nonzero().flatten():
            ratio = (noise[token] if level == "token" else noise[sampled].mean()).exp()
            is_masked.append(not 0.9 <= ratio <= 1.2)
            own = -batch.advantage[row] * logprobs[token] - 0.3 * entropy[token]
            loss = loss + batch.sample_mask[row] * (0 if is_masked[-1] else ratio) * own
            denominator += batch.sample_mask[row]
            gaps.append(abs(float(noise[token])))
    (loss / denominator).backward()
    expected = {
        "actor/loss": (loss / denominator).item(),
        "actor/grad_norm": torch.nn.utils.clip_grad_norm_(model.parameters(), 1).item(),
        "actor/gap": sum(gaps) / len(gaps),
        "actor/importance_masked_fraction": sum(is_masked) / len(is_masked),
    }
    assert 0 < expected["actor/importance_masked_fraction"] < 1

    batch = batch.replace(logprobs=[row.tolist() for row in engine])
    stream = StreamedUpdate(actor, 1)
    for group in (2, 0, 3, 1):
        stream.add(batch.select(batch.group == group), is_last=group == 1)
    for metrics in (stream.result.metrics, actor.update(batch, 1).metrics):
        assert {name: metrics[name] for name in expected} == pytest.approx(expected, rel=1e-4, abs=1e-6)


def test_a_loss_that_fails_on_the_last_stage_leaves_all_ranks_healthy(ranks, model_folder, batch, losses):
    settings = layout_keys("pp=2 dp=2 lr=1e-2 weight_decay=0.1 max_tokens_per_microbatch=24")
    own = [f"algorithm.loss={losses}:fails_later", "algorithm.loss_kwargs.after=1"]
    actor = ranks.start(model_folder("llama"), *own, *settings)
    before = weights_of(actor)
    with pytest.raises(LossError, match=r"losses\.py:fails_later failed: IndexError") as error:
        actor.update(batch, 1)
    assert actor.workers.is_healthy() and not error.value.after_optimizer_step
    torch.testing.assert_close(weights_of(actor), before, atol=0, rtol=0)


@pytest.mark.long
def test_the_run_saves_the_step_before_its_loss_failed(ray, model_folder, rollout_file, losses, tmp_path):
    settings = [
        f"model.path={model_folder('llama')}",
        f"rollout.from_file={rollout_file}",
        f"run={{dir: {tmp_path / 'run'}, steps: 9}}",
        f"algorithm={{loss: '{losses}:fails_later', loss_kwargs: {{after: 2}}, importance_level: sequence}}",
    ]
    with pytest.raises(LossError, match="fails_later failed"):
        train(load_config(None, [*ON_CPU, *settings]))
    assert list(checkpoints_by_step(tmp_path / "run")) == [2]
