# GRPO on 16 nodes of 8 x 80 GB. The actor is colocated with eight engines of two nodes each.
extends: base.yaml
model:
  path: Qwen/Qwen3-235B-A22B
  dimensions:
    Qwen/Qwen3-235B-A22B:
      model_type: qwen3_moe
      num_hidden_layers: 94
      hidden_size: 4096
      num_attention_heads: 64
      num_key_value_heads: 4
      vocab_size: 151936
      max_position_embeddings: 40960
      head_dim: 128
      moe_intermediate_size: 1536
      num_experts: 128
      num_experts_per_tok: 8
cluster:
  address: auto
  nodes: 16
  colocate: true
rollout:
  tp: 16
  sglang:
    attn_dp_size: 4 # four ranks split the four KV heads, so that no KV cache is duplicated
    ep_size: 16
    cuda_graph_max_bs_decode: 128 # graphs for larger batches would take memory from the KV cache
actor:
  tp: 2
  pp: 8
  cp: 2
  ep: 16
  etp: 1
  deep_ep: true # the experts of a pipeline stage span two nodes
  vpp: 2
  first_stage_layers: 12
  last_stage_layers: 10
  cpu_adam: true
