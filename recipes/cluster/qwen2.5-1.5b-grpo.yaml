# GRPO on one GPU of 40 GB or more, with the engine and the actor colocated.
extends: base.yaml
model:
  path: Qwen/Qwen2.5-1.5B-Instruct
  dimensions:
    Qwen/Qwen2.5-1.5B-Instruct:
      model_type: qwen2
      num_hidden_layers: 28
      hidden_size: 1536
      intermediate_size: 8960
      num_attention_heads: 12
      num_key_value_heads: 2
      vocab_size: 151936
      max_position_embeddings: 32768
      tie_word_embeddings: true
cluster:
  gpus_per_node: 1
  gpu_memory_gb: 40
  colocate: true
rollout:
  prompts_per_step: 32
  samples_per_prompt: 8
  max_new_tokens: 2048
actor:
  max_tokens_per_microbatch: 4096
