# GSM8K on two pipeline stages. Give the file: data.train=path/to/train.jsonl
# A model this small rarely solves a problem, so most of the signal is the penalty for running long.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  dtype: float32
run:
  steps: 5
cluster:
  gpus_per_node: 0
data:
  max_prompt_tokens: 192
  prompt_suffix: " Answer in one short sentence."
reward:
  function: gsm8k
  overlong_buffer: 16
  overlong_penalty: 0.2
rollout:
  prompts_per_step: 12
  samples_per_prompt: 8
  max_new_tokens: 48
  temperature: 0.7
  sync_bucket_mb: 30
actor:
  stream_update: false # on two cores, the engine and the trainer are faster taking turns
  pp: 2
  lr: 5e-6
  max_tokens_per_microbatch: 512
mask:
  overlong_filtering: true
  keep_in_baseline: [truncated]
