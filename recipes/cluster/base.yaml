# The settings that the cluster recipes share. It does not run alone. tools/prepare_math.py writes the data.
run:
  steps: 500
checkpoint:
  every: 10
  keep_last: 3
  keep_best: val/reward/mean
cluster:
  gpus_per_node: 8
  gpu_memory_gb: 80
data:
  train: data/math/train.jsonl
  validation: data/math/validation.jsonl
  prompt_suffix: "\n\nReason step by step, and put your final answer in \\boxed{}."
  max_prompt_tokens: 2048
reward:
  function: math
  workers: 8
rollout:
  prompts_per_step: 128
  samples_per_prompt: 16
  max_new_tokens: 8192
validation:
  every: 10
  samples_per_prompt: 16
actor:
  lr: 1e-6
  max_tokens_per_microbatch: 10240 # fits the longest row; more would need more activation checkpointing
  recompute: auto
  overlap_grad_reduce: true
algorithm:
  importance_cap: 2 # truncated importance sampling: in bfloat16, engine and trainer log-probs differ
mask:
  overlong_filtering: true
