# Written by commit 7f0e9f5, from settings with slips that it let through. It must always open as it is.
format_version: 1
model:
  path: null
  dtype: bfloat16
  dimensions: {}
run:
  dir: null
  steps: 100
  seed: 0
  loggers: []
checkpoint:
  every: 50
  keep_last: null
  keep_best: null
  keep_rollouts: null
cluster:
  address: null
  nodes: 1
  gpus_per_node: null
  gpu_memory_gb: null
  check_memory: true
  colocate: false
  env:
    X: 'null'
  timeout: 3600.0
  engine_timeout: 300.0
  max_restarts: 3
data:
  train: []
  validation: []
  prompt_key: null
  answer_key: null
  max_prompt_tokens: null
  chat_template: true
  chat_template_args:
    enable_thinking:false: null
  system_prompt: "Put it in \boxed{}."
  prompt_suffix: None
  shuffle: true
  max_row_bytes: 16777216
reward:
  function: null
  timeout: 30.0
  workers: 2
  max_error_fraction: 0.9
  overlong_buffer: 0
  overlong_penalty: 1.0
rollout:
  prompts_per_step: 32
  samples_per_prompt: 8
  max_new_tokens: 1024
  temperature: 1.0
  top_p: 1.0
  stop:
  - '####'
  - '010'
  - None
  keep_stop_tokens: null
  environment: null
  environment_args:
    headers:
      Authorization: x
  max_turns: 8
  max_staleness: 0
  engines: 1
  tp: 1
  urls: []
  sglang:
    a: null
  sync_bucket_mb: 512.0
  from_file: null
validation:
  every: 0
  max_prompts: null
  samples_per_prompt: 1
  temperature: null
  top_p: null
actor:
  tp: 1
  pp: 1
  vpp: 1
  cp: 1
  ep: 1
  etp: 1
  dp: null
  sequence_parallel: null
  first_stage_layers: null
  last_stage_layers: null
  max_tokens_per_microbatch: 8192
  share_prompts: true
  minibatches: 1
  epochs: 1
  lr: 1.0e-06
  lr_schedule: cosine
  lr_warmup_steps: 0
  lr_decay_steps: 100
  min_lr: 0.0
  betas:
  - 0.9
  - 0.999
  weight_decay: 0.0
  max_grad_norm: 1.0
  recompute: none
  optimizer_offload: false
  overlap_grad_reduce: false
  transformer_engine: null
  fp8: false
  replay_experts: false
  megatron: {}
critic:
  tp: 1
  pp: 1
  vpp: 1
  cp: 1
  ep: 1
  etp: 1
  dp: null
  sequence_parallel: null
  first_stage_layers: null
  last_stage_layers: null
  max_tokens_per_microbatch: 8192
  share_prompts: true
  minibatches: 1
  epochs: 1
  lr: 1.0e-05
  lr_schedule: constant
  lr_warmup_steps: 0
  lr_decay_steps: null
  min_lr: 0.0
  betas:
  - 0.9
  - 0.999
  weight_decay: 0.0
  max_grad_norm: 1.0
  recompute: none
  optimizer_offload: false
  overlap_grad_reduce: false
  transformer_engine: null
  fp8: false
  replay_experts: false
  megatron: {}
  warmup_steps: 0
  value_clip: null
algorithm:
  estimator: grpo
  component_weights: {}
  gamma: 1.0
  gae_lambda: 1.0
  bootstrap_truncated: false
  loss: clipped
  clip_low: 0.2
  clip_high: 0.2
  dual_clip: null
  loss_aggregation: token_mean
  entropy_coef: 0.0
  kl_coef: 0.0
  kl_estimator: k3
  kl_in: loss
  importance_cap: 1.0
  dynamic_sampling: false
  max_refills: 3
mask:
  overlong_filtering: false
  env_flags: true
  keep_in_baseline: []
  max_logprob_gap: null
  rules: []
