# The study's first stage: a small random model learns from worked solutions until it is partly right.
# tools/sums_study.py makes that model from these dimensions.
model:
  path: runs/sums/random
  dtype: float32
  dimensions:
    runs/sums/random:
      model_type: llama
      num_hidden_layers: 3
      hidden_size: 96
      intermediate_size: 288
      num_attention_heads: 4
      vocab_size: 96
      max_position_embeddings: 256
      initializer_range: 0.06
run:
  dir: runs/sums/warm-up
  steps: 2100
checkpoint:
  every: 300
  keep_rollouts: 0
cluster:
  gpus_per_node: 0
algorithm:
  objective: sft
data:
  train: sums:train
  validation: sums:validation
  chat_template: false
rollout:
  prompts_per_step: 32
actor:
  lr: 2e-3
  lr_warmup_steps: 30
  betas: [0.9, 0.98]
  weight_decay: 0.1
  share_prompts: false # these prompts are too short for sharing to save time
