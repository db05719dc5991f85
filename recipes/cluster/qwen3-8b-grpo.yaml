# GRPO on one node of 8 x 80 GB, with the engines and the actor colocated.
extends: base.yaml
model:
  path: Qwen/Qwen3-8B
  dimensions:
    Qwen/Qwen3-8B:
      model_type: qwen3
      num_hidden_layers: 36
      hidden_size: 4096
      intermediate_size: 12288
      num_attention_heads: 32
      num_key_value_heads: 8
      vocab_size: 151936
      max_position_embeddings: 40960
      head_dim: 128
cluster:
  colocate: true
data:
  chat_template_args: {enable_thinking: false} # its thinking rarely ends within max_new_tokens
rollout:
  prompts_per_step: 64
actor:
  tp: 2
