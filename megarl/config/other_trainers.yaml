# The settings of verl, NeMo RL and slime, and what to set in megarl (`ours`) for each. Errors about unknown
# keys quote this table, and tools/migration_docs.py writes it into docs/migration.md.
# The names in a cell are separated by spaces. One that ends in * stands for all that start with it. verl's are
# given without `actor_rollout_ref.`. A row without `ours` is a setting that megarl does not need.

Model and data:
  - ours: model.path
    verl: model.path
    nemo: policy.model_name
    slime: --hf-checkpoint
  - ours: model.dtype
    verl: actor.megatron.dtype rollout.dtype
    nemo: policy.precision
  - verl: actor.megatron.use_mbridge actor.megatron.use_dist_checkpointing actor.megatron.dist_checkpointing_path
    slime: --ref-load
    note: Hugging Face folders load with no conversion step.
  - ours: actor.lora_rank
    verl: model.lora_rank model.lora.rank
  - ours: actor.lora_alpha
    verl: model.lora_alpha model.lora.alpha
  - ours: actor.lora_targets
    verl: model.target_modules model.lora.target_modules
    note: Use Hugging Face's module names. Leaving it unset is the same as verl's `all-linear`.
  - ours: data.train
    verl: data.train_files
    nemo: data.dataset_name data.train_data_path
    slime: --prompt-data
  - ours: data.validation
    verl: data.val_files
    nemo: data.val_data_path
    slime: --eval-prompt-data
  - ours: data.prompt_key
    verl: data.prompt_key
    nemo: data.input_key
    slime: --input-key
  - ours: data.image_key
    verl: data.image_key
    slime: --multimodal-keys
  - ours: data.answer_key
    nemo: data.output_key
    slime: --label-key
  - ours: data.max_prompt_tokens
    verl: data.max_prompt_length rollout.prompt_length
    nemo: data.max_input_seq_length
    slime: --rollout-max-prompt-len
  - verl: data.truncation data.filter_overlong_prompts
    note: A prompt that is too long is masked and counted, never cut or dropped.
  - ours: data.chat_template
    slime: --apply-chat-template
    note: It is on by default.
  - ours: data.chat_template_args.*
    verl: data.apply_chat_template_kwargs.*
  - ours: data.system_prompt data.prompt_suffix
    nemo: data.system_prompt_file data.prompt_file
    note: These keys take the text itself, not the name of a file.
  - verl: data.return_raw_chat
    note: Environments always receive the prompt as chat messages.
  - ours: data.shuffle
    verl: data.shuffle
    nemo: data.shuffle
    slime: --rollout-shuffle
    note: It is on by default.
  - ours: data.sampler data.retire_above
    verl: data.sampler.class_path data.sampler.class_name
    note: A sampler is a function of the prompts' history.

The run:
  - ours: run.steps
    verl: trainer.total_training_steps
    nemo: grpo.max_num_steps
    slime: --num-rollout
  - ours: run.epochs
    verl: trainer.total_epochs
    nemo: grpo.max_num_epochs
    slime: --num-epoch
    note: verl drops each epoch's last, short batch. Here the next epoch fills it, so there are a few more steps.
  - ours: run.seed
    verl: data.seed actor.megatron.seed rollout.seed
    nemo: grpo.seed
    slime: --seed --rollout-seed
  - ours: run.dir
    verl: trainer.default_local_dir
    nemo: checkpointing.checkpoint_dir logger.log_dir
    slime: --save
  - verl: trainer.resume_mode
    slime: --load
    note: A run always continues from the newest checkpoint in `run.dir`.
  - ours: checkpoint.every
    verl: trainer.save_freq
    nemo: checkpointing.save_period checkpointing.enabled
    slime: --save-interval
    note: For verl's -1, write 0.
  - ours: checkpoint.keep_last
    verl: trainer.max_actor_ckpt_to_keep
  - ours: checkpoint.keep_best
    nemo: checkpointing.metric_name checkpointing.keep_top_k
    note: megarl keeps the one best checkpoint, in addition to those of `checkpoint.keep_last`.
  - ours: run.loggers
    verl: trainer.logger
    nemo: logger.wandb_enabled logger.tensorboard_enabled logger.mlflow_enabled
    slime: --use-wandb --use-tensorboard
    note: Leave `console` out; it is always on.
  - verl: trainer.project_name trainer.experiment_name
    nemo: logger.wandb.project logger.wandb.name
    slime: --wandb-project --wandb-group --wandb-key
    note: Set W&B's own environment variables, such as `WANDB_PROJECT` and `WANDB_NAME`. The default name is the run folder's.
  - ours: actor.profile_steps
    verl: global_profiler.steps
    slime: --use-pytorch-profiler
  - verl: trainer.rollout_data_dir
    note: Each step's samples are stored in the run folder.

Nodes:
  - ours: cluster.nodes
    verl: trainer.nnodes rollout.nnodes
    nemo: cluster.num_nodes
    slime: --actor-num-nodes
    note: Count the engines' nodes too. More than one needs `cluster.address`.
  - ours: cluster.gpus_per_node
    verl: trainer.n_gpus_per_node rollout.n_gpus_per_node
    nemo: cluster.gpus_per_node
    slime: --actor-num-gpus-per-node
  - ours: cluster.colocate
    verl: hybrid_engine
    nemo: policy.generation.colocated.enabled
    slime: --colocate
    note: It is off by default in megarl, and on in verl.
  - ours: rollout.engines
    nemo: policy.generation.colocated.resources.*
    slime: --rollout-num-gpus
    note: Divide the number of GPUs for rollouts by `rollout.tp`. If unset, colocated engines fill the GPUs, as in verl; otherwise there is one.
  - ours: cluster.env actor.env rollout.env
    verl: ray_kwargs.ray_init.runtime_env.env_vars.*
    nemo: policy.megatron_cfg.env_vars.*
  - verl: model_engine actor.strategy rollout.name rollout.mode
    nemo: policy.megatron_cfg.enabled policy.dtensor_cfg.* policy.generation.backend
    note: megarl always trains with Megatron-Core, and samples with SGLang.

Sampling:
  - ours: rollout.prompts_per_step
    verl: data.train_batch_size
    nemo: grpo.num_prompts_per_step
    slime: --rollout-batch-size
  - ours: rollout.samples_per_prompt
    verl: rollout.n
    nemo: grpo.num_generations_per_prompt
    slime: --n-samples-per-prompt
  - ours: rollout.max_new_tokens
    verl: data.max_response_length rollout.response_length reward_model.reward_kwargs.max_resp_len
    nemo: policy.generation.max_new_tokens
    slime: --rollout-max-response-len
  - ours: rollout.temperature
    verl: rollout.temperature
    nemo: policy.generation.temperature
    slime: --rollout-temperature
  - ours: rollout.top_p
    verl: rollout.top_p
    nemo: policy.generation.top_p
    slime: --rollout-top-p
  - ours: rollout.top_k
    verl: rollout.top_k
    nemo: policy.generation.top_k
    slime: --rollout-top-k
    note: Instead of -1, leave it unset.
  - ours: rollout.stop
    nemo: policy.generation.stop_strings
    slime: --rollout-stop
  - ours: rollout.environment
    verl: rollout.multi_turn.*
    slime: --custom-generate-function-path
    note: Your code must be ported to megarl's `Environment` interface.
  - ours: rollout.max_turns
    verl: rollout.multi_turn.max_assistant_turns
    nemo: grpo.max_rollout_turns
  - ours: rollout.max_staleness
    verl: async_training.*
    nemo: grpo.async_grpo.*
    note: It counts weight versions, whereas verl's `staleness_threshold` is a fraction of the samples. For slime's `train_async.py`, write 1.
  - verl: rollout.calculate_log_probs
    note: The engine's log-probs are always kept.

Engines:
  - ours: rollout.tp
    verl: rollout.tensor_model_parallel_size
    nemo: policy.generation.vllm_cfg.tensor_parallel_size
    slime: --rollout-num-gpus-per-engine
  - ours: rollout.sglang.ep_size
    verl: rollout.expert_parallel_size rollout.moe_tensor_parallel_size
    nemo: policy.generation.vllm_cfg.expert_parallel_size
    note: Each expert's tensor-parallel size is `rollout.tp` divided by this.
  - ours: rollout.sglang.mem_fraction_static
    verl: rollout.gpu_memory_utilization
    nemo: policy.generation.vllm_cfg.gpu_memory_utilization
    note: It covers weights and KV cache. vLLM's number also covers activations, so start lower.
  - ours: rollout.sglang.context_length
    verl: rollout.max_model_len
    nemo: policy.generation.vllm_cfg.max_model_len policy.max_total_sequence_length
    note: It is best left unset, since `data.max_prompt_tokens` and `rollout.max_new_tokens` already limit a sequence's length.
  - ours: rollout.sglang.max_running_requests
    verl: rollout.max_num_seqs
  - ours: rollout.sglang.chunked_prefill_size
    verl: rollout.max_num_batched_tokens rollout.enable_chunked_prefill
    note: Chunked prefill is on by default, and -1 turns it off.
  - ours: rollout.sglang.*
    verl: rollout.engine_kwargs.sglang.*
    slime: --sglang-*
  - verl: rollout.engine_kwargs.* rollout.enforce_eager
    nemo: policy.generation.vllm_cfg.* policy.generation.vllm_kwargs.*
    note: This option belongs to another inference engine. SGLang's options go under `rollout.sglang`.
  - ours: rollout.quantization
    verl: rollout.quantization
  - ours: rollout.speculation
    verl: model.mtp.enable_rollout
    note: Set it to `mtp`.
  - ours: actor.mtp_coef
    verl: model.mtp.enable_train model.mtp.mtp_loss_scaling_factor
    slime: --enable-mtp-training --mtp-loss-scaling-factor
  - ours: rollout.sync_bucket_mb
    verl: rollout.checkpoint_engine.update_weights_bucket_megabytes
    slime: --update-weight-buffer-size
    note: megarl counts MiB, and slime counts bytes.

Validation:
  - ours: validation.every
    verl: trainer.test_freq
    nemo: grpo.val_period
    slime: --eval-interval
    note: For verl's -1, write 0.
  - ours: validation.before_training
    verl: trainer.val_before_train
    nemo: grpo.val_at_start
  - ours: validation.samples_per_prompt
    verl: rollout.val_kwargs.n
    slime: --n-samples-per-eval-prompt
  - ours: validation.temperature
    verl: rollout.val_kwargs.temperature rollout.val_kwargs.do_sample
    slime: --eval-temperature
    note: The default is `rollout.temperature`. For greedy decoding, which is verl's default, write 0.
  - ours: validation.top_p
    verl: rollout.val_kwargs.top_p
    slime: --eval-top-p
  - ours: validation.max_prompts
    verl: data.val_max_samples
    nemo: grpo.max_val_samples
    note: The limit applies to each data source separately.
  - ours: validation.max_new_tokens
    slime: --eval-max-response-len
  - verl: rollout.val_kwargs.top_k
    slime: --eval-top-k
    note: Validation uses `rollout.top_k`.
  - verl: trainer.val_only
    note: Run `megarl eval`.
  - verl: trainer.log_val_generations
    nemo: logger.num_val_samples_to_print
    note: All samples are kept, in `validation/step_N.parquet`. `megarl report` shows them.

Layout and batches:
  - ours: actor.tp
    verl: actor.megatron.tensor_model_parallel_size
    nemo: policy.megatron_cfg.tensor_model_parallel_size
    slime: --tensor-model-parallel-size
  - ours: actor.pp
    verl: actor.megatron.pipeline_model_parallel_size
    nemo: policy.megatron_cfg.pipeline_model_parallel_size
    slime: --pipeline-model-parallel-size
  - ours: actor.vpp
    verl: actor.megatron.virtual_pipeline_model_parallel_size
  - ours: actor.cp
    verl: actor.megatron.context_parallel_size
    nemo: policy.megatron_cfg.context_parallel_size
    slime: --context-parallel-size
  - ours: actor.ep
    verl: actor.megatron.expert_model_parallel_size
    nemo: policy.megatron_cfg.expert_model_parallel_size
    slime: --expert-model-parallel-size
  - ours: actor.etp
    verl: actor.megatron.expert_tensor_parallel_size
    nemo: policy.megatron_cfg.expert_tensor_parallel_size
    slime: --expert-tensor-parallel-size
    note: The default here is 1; Megatron's own is `tp`.
  - ours: actor.sequence_parallel
    verl: actor.megatron.sequence_parallel
    nemo: policy.megatron_cfg.sequence_parallel
    slime: --sequence-parallel
  - ours: actor.first_stage_layers
    verl: actor.megatron.override_transformer_config.num_layers_in_first_pipeline_stage
    nemo: policy.megatron_cfg.num_layers_in_first_pipeline_stage
    slime: --decoder-first-pipeline-num-layers
  - ours: actor.last_stage_layers
    verl: actor.megatron.override_transformer_config.num_layers_in_last_pipeline_stage
    nemo: policy.megatron_cfg.num_layers_in_last_pipeline_stage
    slime: --decoder-last-pipeline-num-layers
  - ours: actor.max_tokens_per_microbatch
    verl: actor.ppo_max_token_len_per_gpu
    nemo: policy.sequence_packing.train_mb_tokens
    slime: --max-tokens-per-gpu
    note: Multiply verl's and slime's number by `actor.cp`.
  - verl: actor.use_dynamic_bsz actor.ppo_micro_batch_size* rollout.log_prob_* model.use_remove_padding trainer.balance_batch
    nemo: policy.train_micro_batch_size policy.logprob_batch_size policy.sequence_packing.* policy.dynamic_batching.*
    slime: --use-dynamic-batch-size --micro-batch-size --balance-data
    note: megarl always packs sequences and balances micro-batches by tokens, up to `actor.max_tokens_per_microbatch`.
  - ours: actor.minibatches
    verl: actor.ppo_mini_batch_size
    nemo: policy.train_global_batch_size
    slime: --num-steps-per-rollout --global-batch-size
    note: This is the number of mini-batches, not their size. Divide a step's prompts by verl's mini-batch size, or a step's samples by a global batch size.
  - ours: actor.epochs
    verl: actor.ppo_epochs
    nemo: ppo.ppo_epochs
  - verl: ref.*
    note: The reference model runs on the actor's ranks, with the same parallelism, unless the section `reference` gives it a layout of its own.

Memory and kernels:
  - ours: actor.recompute
    verl: >-
      model.enable_gradient_checkpointing actor.megatron.override_transformer_config.recompute_granularity
      actor.megatron.override_transformer_config.recompute_method
    nemo: policy.megatron_cfg.activation_checkpointing
    slime: --recompute-granularity --recompute-method
    note: This is activation checkpointing. For the method `uniform` write `full`, and for `block` write `layers`. For Megatron's `selective`, write `attention` or `selective`.
  - ours: actor.recompute_layers
    verl: actor.megatron.override_transformer_config.recompute_num_layers
    slime: --recompute-num-layers
    note: Set it only for the method `block`. With `uniform` every layer is recomputed, so leave it out.
  - ours: actor.optimizer_offload
    verl: actor.megatron.optimizer_offload
  - verl: actor.megatron.param_offload actor.megatron.grad_offload rollout.free_cache_engine
    note: Under `cluster.colocate`, actor and engines always take turns in GPU memory.
  - ours: actor.cpu_adam
    verl: >-
      actor.optim.override_optimizer_config.optimizer_cpu_offload
      actor.optim.override_optimizer_config.overlap_cpu_optimizer_d2h_h2d
    nemo: policy.megatron_cfg.optimizer.optimizer_cpu_offload
    slime: --optimizer-cpu-offload --overlap-cpu-optimizer-d2h-h2d
  - ours: actor.megatron.optimizer_offload_fraction
    nemo: policy.megatron_cfg.optimizer.optimizer_offload_fraction
    slime: --optimizer-offload-fraction
  - ours: actor.megatron.use_precision_aware_optimizer
    verl: actor.optim.use_precision_aware_optimizer
    nemo: policy.megatron_cfg.optimizer.use_precision_aware_optimizer
    slime: --use-precision-aware-optimizer
  - ours: actor.megatron.exp_avg_dtype actor.megatron.exp_avg_sq_dtype
    verl: actor.optim.exp_avg_dtype actor.optim.exp_avg_sq_dtype
    slime: --exp-avg-dtype --exp-avg-sq-dtype
  - ours: actor.overlap_grad_reduce
    verl: actor.megatron.override_ddp_config.overlap_grad_reduce
    nemo: policy.megatron_cfg.distributed_data_parallel_config.overlap_grad_reduce
    slime: --overlap-grad-reduce
  - ours: actor.overlap_param_gather
    verl: actor.megatron.override_ddp_config.overlap_param_gather
    nemo: policy.megatron_cfg.distributed_data_parallel_config.overlap_param_gather
    slime: --overlap-param-gather
  - ours: actor.deep_ep
    verl: actor.megatron.override_transformer_config.moe_enable_deepep
    slime: --moe-enable-deepep
  - ours: actor.fp8
    verl: actor.megatron.override_transformer_config.fp8
    nemo: policy.megatron_cfg.fp8_cfg.*
    slime: --fp8-format
  - ours: actor.replay_experts
    verl: actor.megatron.router_replay.mode rollout.enable_rollout_routing_replay
    slime: --use-rollout-routing-replay
    note: This is routing replay, with the experts that the engine chose.
  - verl: model.use_fused_kernels
    nemo: policy.logprob_chunk_size
    note: Log-probs are always computed in chunks, without the whole batch's logits.
  - slime: --attention-dropout --hidden-dropout --accumulate-allreduce-grads-in-fp32
    note: There is no dropout, and gradients are float32.
  - ours: actor.megatron.*
    verl: >-
      actor.megatron.override_transformer_config.* actor.megatron.override_ddp_config.*
      actor.optim.override_optimizer_config.*
    nemo: policy.megatron_cfg.distributed_data_parallel_config.*
    note: It takes the fields of Megatron's own configs. Start without them, as megarl chooses fusions itself.

Optimizer:
  - ours: actor.lr
    verl: actor.optim.lr
    nemo: policy.megatron_cfg.optimizer.lr policy.optimizer.kwargs.lr
    slime: --lr
  - ours: actor.lr_schedule
    verl: actor.optim.lr_decay_style
    nemo: policy.megatron_cfg.scheduler.lr_decay_style
    slime: --lr-decay-style
  - ours: actor.lr_warmup_steps
    verl: actor.optim.lr_warmup_steps actor.optim.lr_warmup_steps_ratio
    nemo: policy.megatron_cfg.scheduler.lr_warmup_iters
    slime: --lr-warmup-iters
    note: It counts steps, not optimizer updates. Multiply a ratio by `run.steps`.
  - ours: actor.lr_decay_steps
    verl: actor.optim.lr_decay_steps
    nemo: policy.megatron_cfg.scheduler.lr_decay_iters
    slime: --lr-decay-iters
    note: It counts steps, not optimizer updates.
  - ours: actor.min_lr
    verl: actor.optim.min_lr
    nemo: policy.megatron_cfg.optimizer.min_lr
    slime: --min-lr
  - ours: actor.betas
    verl: actor.optim.betas
    nemo: policy.megatron_cfg.optimizer.adam_beta1 policy.megatron_cfg.optimizer.adam_beta2
    slime: --adam-beta1 --adam-beta2
  - ours: actor.weight_decay
    verl: actor.optim.weight_decay
    nemo: policy.megatron_cfg.optimizer.weight_decay
    slime: --weight-decay
    note: The default is 0 here, and 0.01 in verl.
  - ours: actor.max_grad_norm
    verl: actor.optim.clip_grad actor.grad_clip
    nemo: policy.max_grad_norm
    slime: --clip-grad
  - verl: actor.optim.optimizer
    nemo: policy.megatron_cfg.optimizer.optimizer
    slime: --optimizer
    note: The optimizer is AdamW.
  - ours: critic.lr
    slime: --critic-lr
  - ours: critic.warmup_steps
    verl: trainer.critic_warmup
    nemo: ppo.policy_training_start_step
    slime: --num-critic-only-steps
  - ours: critic.value_clip
    verl: critic.cliprange_value
    slime: --value-clip

Algorithm:
  - ours: algorithm.estimator
    verl: algorithm.adv_estimator algorithm.norm_adv_by_std_in_grpo
    nemo: grpo.adv_estimator.name grpo.normalize_rewards grpo.use_leave_one_out_baseline
    slime: --advantage-estimator --disable-grpo-std-normalization
    note: For GRPO without dividing by the standard deviation, write `dr_grpo`. For a leave-one-out baseline, write `rloo`.
  - ours: algorithm.gamma
    verl: algorithm.gamma
    slime: --gamma
  - ours: algorithm.gae_lambda
    verl: algorithm.lam
    slime: --lambd
  - ours: algorithm.loss
    verl: actor.policy_loss.loss_mode
    nemo: loss_fn.sequence_level_importance_ratios
    note: For verl's `vanilla`, write `clipped`. For sequence-level importance ratios, write `gspo`.
  - ours: algorithm.clip_low algorithm.clip_high
    verl: actor.clip_ratio
    slime: --eps-clip
  - ours: algorithm.clip_low
    verl: actor.clip_ratio_low
    nemo: loss_fn.ratio_clip_min
  - ours: algorithm.clip_high
    verl: actor.clip_ratio_high
    nemo: loss_fn.ratio_clip_max
    slime: --eps-clip-high
  - ours: algorithm.dual_clip
    verl: actor.clip_ratio_c
    nemo: loss_fn.ratio_clip_c
    slime: --eps-clip-c
    note: It is off by default in megarl, and 3 in verl.
  - ours: algorithm.loss_aggregation
    verl: actor.loss_agg_mode
    nemo: loss_fn.token_level_loss
    slime: --calculate-per-token-loss
    note: verl's `token-mean` is `token_mean`, and its `seq-mean-token-mean`, which is slime's default, is `sequence_mean`.
  - ours: algorithm.kl_coef
    verl: actor.use_kl_loss actor.kl_loss_coef
    nemo: loss_fn.reference_policy_kl_penalty
    slime: --use-kl-loss --kl-loss-coef
    note: 0 turns the KL penalty off.
  - ours: algorithm.kl_coef algorithm.kl_in=reward
    verl: algorithm.use_kl_in_reward algorithm.kl_ctrl.kl_coef
    slime: --kl-coef
    note: Set these only for a KL penalty in the reward. megarl puts the penalty in the reward or in the loss, never in both. Halve the coefficient if your rewards change from ±1 to 0 or 1.
  - ours: algorithm.kl_estimator
    verl: actor.kl_loss_type algorithm.kl_penalty
    nemo: loss_fn.reference_policy_kl_type
    slime: --kl-loss-type
    note: The names `kl`, `mse` and `low_var_kl` are `k1`, `k2` and `k3`.
  - ours: algorithm.entropy_coef
    verl: actor.entropy_coeff
    slime: --entropy-coef
  - ours: algorithm.importance_cap
    verl: algorithm.rollout_correction.rollout_is algorithm.rollout_correction.rollout_is_threshold
    nemo: loss_fn.use_importance_sampling_correction loss_fn.truncated_importance_sampling_ratio
    slime: --use-tis --tis-clip
    note: Setting the cap turns on truncated importance sampling.
  - ours: algorithm.importance algorithm.importance_floor algorithm.importance_level
    verl: algorithm.rollout_correction.rollout_rs
    slime: --tis-clip-low
    note: Masked tokens stay in the denominator.
  - ours: algorithm.dynamic_sampling
    verl: algorithm.filter_groups.enable algorithm.filter_groups.metric
    nemo: grpo.use_dynamic_sampling
    slime: --dynamic-sampling-filter-path
    note: The filter reads the raw reward.
  - ours: algorithm.max_refills
    verl: algorithm.filter_groups.max_num_gen_batches
    note: Write one less than verl's number, which also counts the first round. In megarl 0 means no refills, so for verl's 0, which means no limit, write a large number.
  - ours: mask.overlong_filtering
    nemo: grpo.overlong_filtering

Rewards:
  - ours: reward.function
    verl: custom_reward_function.path custom_reward_function.name reward.custom_reward_function.*
    nemo: env.*
    slime: --rm-type --custom-rm-path
    note: Write it as `file.py:name`. It has no default, whereas verl picks a reward function by `data_source`.
  - ours: reward.kwargs.*
    verl: custom_reward_function.reward_kwargs.* reward.custom_reward_function.reward_kwargs.*
    note: A reward function written for slime reads them from `args`.
  - ours: reward.kwargs.reward_key
    slime: --reward-key
  - ours: reward.kwargs.sandbox_fusion_url
    verl: reward_model.sandbox_fusion.url
    note: Set `reward.function` to `code`, which needs no server where bubblewrap runs. It gives 0 or 1, not the share of tests passed.
  - ours: reward.kwargs.memory_mb
    verl: reward_model.sandbox_fusion.memory_limit_mb
  - ours: reward.workers
    verl: reward_model.sandbox_fusion.max_concurrent
    note: It counts for each engine.
  - verl: reward_model.enable reward_model.model.*
    note: Serve it with SGLang, and set `reward.function` to `reward_model`, or to `judge` for a generative one.
  - verl: reward_model.reward_manager reward_model.reward_kwargs.overlong_buffer_cfg.log
    note: For DAPO's reward manager, set `reward.overlong_buffer`; metrics show the raw reward. A function that names `solution_strs` gets one group at a time.
  - ours: reward.overlong_buffer
    verl: >-
      reward_model.reward_kwargs.overlong_buffer_cfg.len reward_model.reward_kwargs.overlong_buffer_cfg.enable
      reward_model.overlong_buffer.len reward_model.overlong_buffer.enable
    nemo: grpo.reward_shaping.overlong_buffer_length
    note: It counts tokens, and 0 turns the penalty off.
  - ours: reward.overlong_penalty
    verl: reward_model.reward_kwargs.overlong_buffer_cfg.penalty_factor reward_model.overlong_buffer.penalty_factor
    nemo: grpo.reward_shaping.overlong_buffer_penalty
    note: With a built-in reward function, halve verl's number. Its DAPO reward is ±1 and megarl's is 0 or 1, so its 1.0 is 0.5 here. Halve NeMo RL's too if it scales its rewards to ±1.
