# GRPO on 2 nodes of 8 x 80 GB. The actor is colocated with four engines. The vision tower is not trained.
extends: base.yaml
model:
  path: Qwen/Qwen3.5-35B-A3B
  dimensions:
    Qwen/Qwen3.5-35B-A3B:
      model_type: qwen3_5_moe
      text_config:
        num_hidden_layers: 40
        full_attention_interval: 4
        hidden_size: 2048
        num_attention_heads: 16
        num_key_value_heads: 2
        head_dim: 256
        linear_num_key_heads: 16
        linear_num_value_heads: 32
        linear_key_head_dim: 128
        linear_value_head_dim: 128
        moe_intermediate_size: 512
        shared_expert_intermediate_size: 512
        num_experts: 256
        num_experts_per_tok: 8
        vocab_size: 248320
        max_position_embeddings: 262144
cluster:
  address: auto
  nodes: 2
  colocate: true
rollout:
  tp: 4
actor:
  tp: 2
  pp: 2
  ep: 8
