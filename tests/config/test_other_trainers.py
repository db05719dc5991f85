import runpy
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from megarl.config import load_config
from megarl.config.keys import kinds_of
from megarl.config.other_trainers import advice_for, read_table
from megarl.errors import InputError

RECIPES = Path(__file__).parents[2] / "recipes"
ROWS = [row for rows in read_table().values() for row in rows]
# By prefix, the names that verl's examples/grpo_trainer/run_qwen3_30b_a3b_megatron.sh sets.
PARALLEL = " ".join(
    f"{kind}_parallel_size"
    for kind in ("tensor_model", "pipeline_model", "virtual_pipeline_model", "expert_model", "context")
)
LOAD = "param_offload use_mbridge dist_checkpointing_path use_dist_checkpointing"
LOG_PROB = "log_prob_use_dynamic_bsz log_prob_max_token_len_per_gpu log_prob_micro_batch_size_per_gpu"
VERL_SCRIPT = {
    "": "model_engine reward_model.reward_manager +reward_model.reward_kwargs.max_resp_len",
    "algorithm.": "adv_estimator use_kl_in_reward kl_ctrl.kl_coef",
    "+reward_model.reward_kwargs.overlong_buffer_cfg.": "enable len penalty_factor log",
    "data.": """train_files val_files train_batch_size return_raw_chat max_prompt_length max_response_length
        filter_overlong_prompts truncation""",
    "actor_rollout_ref.model.": "path use_fused_kernels use_remove_padding enable_gradient_checkpointing",
    "actor_rollout_ref.actor.": """optim.lr ppo_mini_batch_size ppo_micro_batch_size_per_gpu use_dynamic_bsz
        ppo_max_token_len_per_gpu use_kl_loss kl_loss_coef kl_loss_type entropy_coeff clip_ratio_low
        clip_ratio_high clip_ratio_c loss_agg_mode""",
    "actor_rollout_ref.actor.megatron.": f"{PARALLEL} {LOAD} optimizer_offload grad_offload",
    "+actor_rollout_ref.actor.megatron.override_transformer_config.": """recompute_method
        recompute_granularity recompute_num_layers apply_rope_fusion masked_softmax_fusion
        bias_activation_fusion bias_dropout_fusion gradient_accumulation_fusion deallocate_pipeline_outputs
        persist_layer_norm moe_grouped_gemm moe_permute_fusion""",
    "actor_rollout_ref.rollout.": f"""name tensor_model_parallel_size gpu_memory_utilization n {LOG_PROB}
        calculate_log_probs enable_chunked_prefill max_num_seqs max_num_batched_tokens max_model_len
        prompt_length response_length temperature top_p val_kwargs.do_sample val_kwargs.temperature
        val_kwargs.top_p val_kwargs.n checkpoint_engine.update_weights_bucket_megabytes
        moe_tensor_parallel_size expert_parallel_size quantization""",
    "++actor_rollout_ref.rollout.engine_kwargs.trtllm.": """batch_wait_timeout_iters
        batch_wait_max_tokens_ratio moe_config.backend""",
    "actor_rollout_ref.ref.": LOG_PROB,
    "actor_rollout_ref.ref.megatron.": f"{PARALLEL} {LOAD}",
    "trainer.": """balance_batch logger project_name experiment_name n_gpus_per_node nnodes save_freq
        test_freq total_epochs resume_mode val_before_train log_val_generations""",
}


def refusal(*overrides, recipe=None):
    with pytest.raises(InputError) as error:
        load_config(recipe, overrides)
    return str(error.value)


def test_the_page_is_current():
    tool = runpy.run_path(str(Path(__file__).parents[2] / "tools" / "migration_docs.py"))
    assert tool["PAGE"].read_text(encoding="utf-8") == tool["page"](), "run tools/migration_docs.py"


def test_our_keys_exist_and_each_of_theirs_has_one_row():
    ours = [key.partition("=")[0] for row in ROWS for key in row.ours]
    assert [key for key in ours if not kinds_of(key)] == []
    assert all(row.ours or row.note for row in ROWS)
    rows_of = Counter(name for row in ROWS for name in {n for names in row.theirs.values() for n in names})
    assert [name for name, count in rows_of.items() if count > 1] == []


def test_a_pasted_verl_script_gets_an_answer_for_each_setting():
    keys = [prefix + name for prefix, names in VERL_SCRIPT.items() for name in names.split()]
    heading, *lines = refusal("data.prompt_key=prompt", *(f"{key}=[x" for key in keys)).splitlines()
    assert heading == f"{len(keys)} settings are unknown:" and len(keys) == 109
    assert {line.split(":")[0].strip() for line in lines} == {key.lstrip("+") for key in keys}
    assert [line for line in lines if "this setting of verl" not in line] == []


@pytest.mark.parametrize(
    ("setting", "advice"),
    [
        ("actor_rollout_ref.rollout.n=8", "set rollout.samples_per_prompt"),
        ("rollout.n=8", "set rollout.samples_per_prompt"),
        ("++trainer.total_epochs=2", "set run.epochs"),
        ("critic.optim.lr=1e-5", "set critic.lr"),
        ("grpo.val_at_start=false", "of NeMo RL, set validation.before_training"),
        ("+reward_model.reward_kwargs.overlong_buffer_cfg.penalty_factor=1", "its 1.0 is 0.5 here"),
        ("reward_model.model.path=some/model", "set `reward.function` to `reward_model`"),
        ("actor_rollout_ref.rollout.quantization=fp8", "set rollout.quantization"),
        ("custom_reward_function.reward_kwargs.k=1", "set reward.kwargs.k"),
        ("--rollout-top-k=20", "of slime, set rollout.top_k"),
        ("--sglang-mem-fraction-static", "set rollout.sglang.mem_fraction_static"),
    ],
)
def test_another_trainers_setting_is_answered_with_ours(setting, advice):
    assert advice in refusal(setting)


@pytest.mark.parametrize("recipe", sorted(RECIPES.glob("*/*dapo*.yaml")), ids=lambda path: path.stem)
def test_a_dapo_recipes_penalty_is_half_the_gap_between_right_and_wrong(recipe):
    """The paper takes up to 1 from rewards of -1 and 1. The built-in graders give 0 and 1."""
    reward = load_config(recipe).reward
    assert reward.function in ("math", "arithmetic") and reward.overlong_buffer
    assert reward.overlong_penalty == 0.5


def test_another_trainers_recipe_is_answered_with_our_keys(tmp_path):
    (tmp_path / "r.yaml").write_text("policy:\n  generation: {top_k: null}\n")
    assert "set rollout.top_k" in refusal(recipe=tmp_path / "r.yaml")
    assert advice_for("critic.lrr") is None


def test_the_command_answers_slimes_flags():
    args = ["train", "cpu/demo", "--rollout-batch-size", "32", "--colocate"]
    result = subprocess.run([sys.executable, "-m", "megarl", *args], capture_output=True, text=True)
    assert result.returncode == 2
    assert "set rollout.prompts_per_step" in result.stderr and "set cluster.colocate" in result.stderr
