# GRPO on 16 nodes of 8 x 80 GB. The actor is colocated with 16 engines of one node each.
# The published weights are FP8. The actor trains in bfloat16, and quantises them again in each weight sync.
extends: base.yaml
model:
  path: MiniMaxAI/MiniMax-M2.5
  dimensions:
    MiniMaxAI/MiniMax-M2.5:
      model_type: minimax_m2
      num_hidden_layers: 62
      hidden_size: 3072
      intermediate_size: 1536
      num_attention_heads: 48
      num_key_value_heads: 8
      head_dim: 128
      rotary_dim: 64
      num_local_experts: 256
      num_experts_per_tok: 8
      vocab_size: 200064
      max_position_embeddings: 196608
cluster:
  address: auto
  nodes: 16
  colocate: true
rollout:
  tp: 8
  quantization: fp8
  sglang:
    ep_size: 8 # an eighth of an expert would not be a whole number of FP8 blocks
    cuda_graph_max_bs_decode: 128 # graphs for larger batches would take memory from the KV cache
actor:
  tp: 4
  pp: 8
  ep: 16
  deep_ep: true # the experts of a pipeline stage span two nodes
  first_stage_layers: 7
  last_stage_layers: 7
  replay_experts: true
