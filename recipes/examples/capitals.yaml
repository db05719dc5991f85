# The tutorial's run. Its paths start at the root of a checkout: megarl train examples/capitals
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  dtype: float32 # faster than bfloat16 on most CPUs
cluster:
  gpus_per_node: 0
run:
  steps: 10
data:
  train: recipes/examples/train.csv
  validation: recipes/examples/val.csv
reward:
  function: recipes/examples/reward.py:compute_score
rollout:
  prompts_per_step: 4
  samples_per_prompt: 8
  max_new_tokens: 24
  sync_bucket_mb: 30 # small messages are faster on a CPU
validation:
  samples_per_prompt: 8
actor:
  lr: 1e-5
  stream_update: false # with few cores, engine and trainer do better in turns
mask:
  overlong_filtering: true
  keep_in_baseline: [truncated]
