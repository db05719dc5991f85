"""What `rollout.speculation` and `actor.mtp_coef` lead to, and what they refuse."""

from pathlib import Path

import pytest

from megarl.config import load_config
from megarl.config.comparing import check_resumable
from megarl.engines.delta_support import sync_mode
from megarl.engines.engine_checks import check_engine
from megarl.engines.external_servers import check_speculation as check_server
from megarl.engines.server_args import can_start_empty, server_options
from megarl.engines.speculation import check_speculation
from megarl.errors import InputError
from megarl.metrics.engine_metrics import EngineActivity, engine_metrics
from megarl.models.file_checks import check_weights
from megarl.models.hf_config import parse_architecture, read_architecture
from megarl.models.role_architecture import role_architecture
from megarl.planning.planner import Planner, configured_architecture
from tests.support import mtp_models, tiny_models


def speculating(*settings):
    return load_config(None, ["rollout.speculation=mtp", *settings])


def test_speculation_trains_the_layer_unless_told_not_to():
    assert load_config(None, []).actor.mtp_coef == speculating("actor.mtp_coef=0").actor.mtp_coef == 0
    assert speculating().actor.mtp_coef == 0.1


@pytest.mark.parametrize(
    ("setting", "adaptive", "running"),
    [("{}", True, 2048), ("{speculative_num_steps: 2}", False, 256), ("{attn_dp_size: 2}", False, 512)],
)
def test_engines_draft_for_the_tail_where_they_can_and_keep_large_batches(setting, adaptive, running):
    config = speculating("rollout.tp=2", f"rollout.sglang={setting}")
    options = server_options(config, on_gpu=True)
    assert (options["speculative_adaptive"], options["max_running_requests"]) == (adaptive, running)
    assert options["speculative_num_draft_tokens"] == options["speculative_num_steps"] + 1
    assert can_start_empty(config) and sync_mode(config) == "full"


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("rollout.sglang.speculative_accept_threshold_single=0.9", "more often than the policy"),
        ("rollout.sglang.speculative-accept-threshold-a=0", "more often than the policy"),
        ("rollout.sglang.speculative_eagle_topk=4", "not a tree"),
        ("rollout.sglang.speculative_algorithm=NGRAM", "follows from rollout.speculation"),
        ("rollout.env.SGLANG_SIMULATE_ACC_LEN=3", "without verifying"),
        ("rollout.top_k=20 rollout.top_p=0.9", "set only one of the two"),
        ("rollout.top_k=20 validation.top_p=0.9", "set only one of the two"),
        ("actor.lora_rank=8", "cannot be combined with actor.lora_rank"),
    ],
)
def test_settings_that_would_change_the_samples_are_refused(setting, message):
    with pytest.raises(InputError, match=message):
        check_speculation(speculating(*setting.split()))


def test_a_running_server_must_draft_a_chain_and_verify_it_exactly():
    info = {
        "speculative_algorithm": "EAGLE",
        "speculative_eagle_topk": 1,
        "speculative_accept_threshold_acc": 1.0,
    }
    check_server("url", info, speculating())
    for change in ({"speculative_algorithm": None}, {"speculative_accept_threshold_acc": 0.5}):
        with pytest.raises(InputError, match="the engine at url cannot be used"):
            check_server("url", info | change, speculating())


@pytest.mark.parametrize("key", ["rollout.speculation=mtp", "actor.mtp_coef=1"])
def test_a_model_without_the_layer_is_refused(model_folder, key):
    config = load_config(None, [key])
    for kind, changes in (("qwen3", {}), ("glm4_moe", {"num_nextn_predict_layers": 0})):
        model = parse_architecture(tiny_models.stated_config(kind, **changes), kind)
        assert role_architecture(config, "critic", model) is model
        with pytest.raises(InputError, match=f"{key.partition('=')[0]}: needs a model with one multi-token"):
            role_architecture(config, "actor", model)
    folder = model_folder("glm4_moe")  # whose config.json has the layer, and whose files do not
    with pytest.raises(InputError, match="has no multi-token prediction layer"):
        check_weights(folder, role_architecture(config, "actor", read_architecture(folder)))


@pytest.mark.parametrize("kind", mtp_models.KINDS_WITHOUT_DRAFTS)
def test_some_families_train_the_layer_but_do_not_draft(kind):
    model = parse_architecture(tiny_models.stated_config(kind, num_nextn_predict_layers=1), kind)
    assert role_architecture(load_config(None, ["actor.mtp_coef=1"]), "actor", model).mtp
    with pytest.raises(InputError, match="mtp_coef alone still trains"):
        check_engine(speculating(), model)


def test_a_resume_may_begin_to_train_the_layer_but_not_drop_it():
    plain, trained = load_config(None, []), speculating()
    assert check_resumable(trained, plain.model_dump(mode="json"), Path("run/checkpoints/step"))
    with pytest.raises(InputError, match=r"actor\.mtp_coef.*would be lost"):
        check_resumable(plain, trained.model_dump(mode="json"), Path("run/checkpoints/step"))


@pytest.mark.slow
def test_the_plan_counts_the_layer_of_deepseek_v3():
    recipe = "cluster/deepseek-v3-grpo"
    model = configured_architecture(load_config(recipe, []).model)
    # Published: 11.5B parameters of its own, beside the embedding and the head that it shares.
    assert (model.with_mtp.parameters - model.parameters) / 1e9 == pytest.approx(11.5, abs=0.15)
    plain, drafting = (
        Planner(model, 8, 80).plan(load_config(recipe, settings))
        for settings in ([], ["rollout.speculation=mtp"])
    )
    assert drafting.stages["actor"][0].peak == plain.stages["actor"][0].peak
    assert drafting.stages["actor"][-1].optimizer > plain.stages["actor"][-1].optimizer
    assert (
        drafting.engine.weights > plain.engine.weights and drafting.engine.kv_tokens < plain.engine.kv_tokens
    )


def test_the_accepted_length_is_a_mean_over_verifications():
    activities = [
        EngineActivity(verifications=3, accepted_drafts=9),
        EngineActivity(verifications=7, accepted_drafts=1),
    ]
    assert engine_metrics(activities, 1)["rollout/accept_length"] == 2
