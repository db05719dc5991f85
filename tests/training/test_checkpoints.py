"""Checkpoints of real Megatron ranks: across layouts, and what they cost each rank."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from megarl.algorithms import add_advantages
from megarl.errors import InputError
from megarl.models.hf_config import read_architecture
from megarl.planning.trainer_memory import trainer_memory
from megarl.training.hf_export import export_weights
from tests.support import tiny_models
from tests.support.workers import layout_keys, weights_of
from tests.training.test_trainer import everything

pytestmark = pytest.mark.workers


def save(trainer, folder, while_writing=lambda: None):
    folder.mkdir()
    trainer.workers.call("begin_save", folder)
    while_writing()
    trainer.workers.call("finish_save")


@pytest.mark.parametrize(
    ("kind", "saved_as", "resumed_as", "steps_before"),
    [
        ("llama", "tp=2", "pp=2", 2),
        ("qwen2", "pp=2 vpp=2 dp=2 optimizer_offload=true", "tp=2 cp=2 optimizer_offload=true", 2),
        ("qwen3_moe", "dp=2 ep=2 pp=2", "tp=2 etp=2", 2),
        ("llama", "dp=3 overlap_param_gather=true", "dp=2 pp=2 overlap_param_gather=true", 2),
        ("qwen3_moe", "tp=2 dp=2", "dp=4 ep=2", 2),
        ("qwen3_moe", "", "tp=2 dp=2 ep=2", 0),
        ("deepseek_v3", "tp=2 pp=2 ep=2", "dp=2 ep=2", 1),
        pytest.param("moonlight", "dp=2 ep=2", "tp=2 pp=2", 1, marks=pytest.mark.slow),
        pytest.param("glm4_moe", "dp=2 cp=2 ep=4", "tp=2 etp=2", 1, marks=pytest.mark.slow),
    ],
)
def test_a_checkpoint_resumes_in_another_layout_and_exports(
    ranks, model_folder, batch, tmp_path, kind, saved_as, resumed_as, steps_before
):
    adam = "lr=2e-3 megatron.adam_eps=1e-5"
    actor = ranks.start(model_folder(kind), *layout_keys(f"{saved_as} {adam}"))
    for step in range(steps_before):
        actor.update(batch, step + 1)
    saved = weights_of(actor)
    save(actor, tmp_path / "actor", while_writing=lambda: [actor.update(batch, step) for step in (3, 4)])
    unbroken = weights_of(actor)

    actor = ranks.start(model_folder(kind, seed=1), *layout_keys(f"{resumed_as} {adam}"))
    actor.workers.call("load", tmp_path / "actor")
    torch.testing.assert_close(weights_of(actor), saved, atol=0, rtol=0)
    for step in (3, 4):
        actor.update(batch, step)
    torch.testing.assert_close(weights_of(actor), unbroken, atol=2e-5, rtol=0)

    out = shutil.copytree(
        model_folder(kind), tmp_path / "out", ignore=shutil.ignore_patterns("*.safetensors")
    )
    export_weights(tmp_path / "actor", out, 40_000, actor.config.model)
    torch.testing.assert_close(tiny_models.stored_tensors(tiny_models.load_model(out)), saved, atol=0, rtol=0)
    files = set(json.loads((out / "model.safetensors.index.json").read_text())["weight_map"].values())
    assert len(files) > 2
    assert all(sum(t.nbytes for t in load_file(out / file).values()) <= 40_000 for file in files)


def test_a_bfloat16_critic_resumes_exactly(ranks, model_folder, batch, tmp_path):
    def start():
        settings = [
            "model.dtype=bfloat16",
            "algorithm.estimator=gae",
            *layout_keys("tp=2 dp=2 lr=1e-3", "critic"),
        ]
        return ranks.start(model_folder("llama"), *settings, role="critic")

    def train(critic):
        for step in (1, 2):
            values = critic.values(batch, everything(batch))[0]
            critic.update(add_advantages(batch.replace(values=values), critic.config), step)
        return critic.workers.call("local_parameters")

    critic = start()
    train(critic)
    save(critic, tmp_path / "critic")
    unbroken, critic = train(critic), start()
    critic.workers.call("load", tmp_path / "critic")
    torch.testing.assert_close(train(critic), unbroken, atol=0, rtol=0)


def test_each_rank_writes_reads_and_holds_only_its_optimizer_shards(ranks, model_folder, batch, tmp_path):
    folder = model_folder("llama3", hidden_size=512, intermediate_size=2048, vocab_size=4000)
    actor = ranks.start(folder, "model.dtype=bfloat16", "actor.dp=4")
    actor.update(batch, 1)
    model = read_architecture(folder)
    planned = trainer_memory(actor.config, "actor", model, 4)[0].checkpoint
    assert planned == pytest.approx(model.parameters * (2 + 12) / 4, rel=0.01)

    def extra_memory(work):
        actor.workers.call("watch_memory")
        work()
        return actor.workers.call("extra_memory")

    save(actor, tmp_path / "first")  # these two import what saving and loading need
    actor.workers.call("load", tmp_path / "first")
    saving = extra_memory(lambda: save(actor, tmp_path / "actor"))
    before = actor.workers.call("bytes_read")
    actor.workers.call("load", tmp_path / "actor")
    read = [now - then for now, then in zip(actor.workers.call("bytes_read"), before, strict=True)]
    loading = extra_memory(lambda: actor.workers.call("load", tmp_path / "actor"))
    written = [path.stat().st_size for path in (tmp_path / "actor").glob("*.distcp")]
    print(f"planned {planned}, saving {saving}, loading {loading}, read {read}, written {written}")
    assert written == pytest.approx([planned] * 4, rel=0.02)
    assert read == pytest.approx([planned] * 4, rel=0.1)
    assert max(saving) < 1.25 * planned and max(loading) < 1.25 * planned


def test_the_writer_thread_does_not_use_cuda(ranks, model_folder, tmp_path):
    actor = ranks.start(model_folder("llama"))
    actor.workers.call("forbid_cuda_in_other_threads")
    save(actor, tmp_path / "actor")
    actor.workers.call("undo_patches")
    assert (tmp_path / "actor" / ".metadata").exists()


@pytest.mark.parametrize(
    ("changes", "problem"),
    [({"num_hidden_layers": 6}, "lacks decoder.layers"), ({"hidden_size": 48}, "has the shape")],
)
def test_another_models_checkpoint_is_refused(ranks, model_folder, tmp_path, changes, problem):
    save(ranks.start(model_folder("llama")), tmp_path / "actor")
    other = ranks.start(model_folder("llama", **changes))
    with pytest.raises(InputError, match=problem):
        other.workers.call("load", tmp_path / "actor")
