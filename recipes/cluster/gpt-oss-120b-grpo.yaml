# GRPO on 8 nodes of 8 x 80 GB. The actor is colocated with eight engines.
# The published experts are MXFP4. The actor and the engines hold them in bfloat16.
extends: base.yaml
model:
  path: openai/gpt-oss-120b
  dimensions:
    openai/gpt-oss-120b:
      model_type: gpt_oss
      num_hidden_layers: 36
      hidden_size: 2880
      intermediate_size: 2880
      num_attention_heads: 64
      num_key_value_heads: 8
      head_dim: 64
      sliding_window: 128
      num_local_experts: 128
      num_experts_per_tok: 4
      vocab_size: 201088
      max_position_embeddings: 131072
cluster:
  address: auto
  nodes: 8
  colocate: true
rollout:
  tp: 8
actor:
  tp: 2
  pp: 4
  ep: 8
