# GSM8K on two pipeline stages. Give the file: data.train=path/to/train.jsonl
# A model this small rarely solves a problem; this shows the parts at work, not a gain.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  dtype: float32
run:
  steps: 4
cluster:
  gpus_per_node: 0
data:
  max_prompt_tokens: 192
reward:
  function: gsm8k
rollout:
  prompts_per_step: 8
  samples_per_prompt: 8
  max_new_tokens: 128
  temperature: 0.7
  sync_bucket_mb: 30
actor:
  pp: 2
  lr: 2e-6
  max_tokens_per_microbatch: 512
mask:
  overlong_filtering: true
