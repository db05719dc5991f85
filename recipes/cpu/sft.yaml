# Supervised fine-tuning (SFT) on the demo's task. For your own rows: data.train=FILE data.validation=FILE
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  dtype: float32
run:
  epochs: 1
cluster:
  gpus_per_node: 0
algorithm:
  objective: sft
data:
  train: arithmetic:train
  validation: arithmetic:validation
rollout:
  prompts_per_step: 8
actor:
  lr: 5e-5
  max_tokens_per_microbatch: 2048
