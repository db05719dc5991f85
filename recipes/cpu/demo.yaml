# GRPO with overlong filtering on one-digit sums. Needs two CPU cores and 8 GB of memory.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  dtype: float32 # bfloat16 is several times slower on CPUs without instructions for it
run:
  steps: 25
cluster:
  gpus_per_node: 0
data:
  train: arithmetic:train
  validation: arithmetic:validation
reward:
  function: arithmetic
rollout:
  prompts_per_step: 4
  samples_per_prompt: 8
  max_new_tokens: 24
  sync_bucket_mb: 30
validation:
  samples_per_prompt: 4
actor:
  lr: 1e-5
  stream_update: false # answers are short, so engine and trainer are faster taking turns on all cores
mask:
  overlong_filtering: true
  keep_in_baseline: [truncated] # their reward of 0 raises the advantage of answers that finish
