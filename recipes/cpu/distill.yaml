# On-policy distillation: the 135M model learns from the 360M one, on its own samples and with no reward.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  dtype: float32
  dimensions:
    HuggingFaceTB/SmolLM2-360M-Instruct:
      model_type: llama
      num_hidden_layers: 32
      hidden_size: 960
      intermediate_size: 2560
      num_attention_heads: 15
      num_key_value_heads: 5
      vocab_size: 49152
      max_position_embeddings: 8192
      tie_word_embeddings: true
run:
  steps: 12
cluster:
  gpus_per_node: 0
algorithm:
  objective: distill
  teacher: HuggingFaceTB/SmolLM2-360M-Instruct
data:
  train: arithmetic:train
rollout:
  prompts_per_step: 8
  samples_per_prompt: 4
  max_new_tokens: 16
  sync_bucket_mb: 30
actor:
  lr: 2e-5
  lr_schedule: linear # at a constant learning rate, the KL climbs again after about ten steps
  stream_update: false # on two cores, the engine and the trainer are faster taking turns
