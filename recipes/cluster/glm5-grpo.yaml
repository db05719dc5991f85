# GRPO with rows of up to 32,768 tokens, on 64 nodes of 8 x 80 GB.
# The actor is colocated with 16 engines of four nodes each.
extends: base.yaml
model:
  path: zai-org/GLM-5
  dimensions:
    zai-org/GLM-5:
      model_type: glm_moe_dsa
      num_hidden_layers: 78
      first_k_dense_replace: 3
      hidden_size: 6144
      intermediate_size: 12288
      num_attention_heads: 64
      num_key_value_heads: 64
      q_lora_rank: 2048
      kv_lora_rank: 512
      qk_nope_head_dim: 192
      qk_rope_head_dim: 64
      v_head_dim: 256
      index_n_heads: 32
      index_head_dim: 128
      index_topk: 2048
      moe_intermediate_size: 2048
      n_routed_experts: 256
      n_shared_experts: 1
      num_experts_per_tok: 8
      vocab_size: 154880
      max_position_embeddings: 202752
      rope_parameters: {rope_type: default, rope_theta: 1000000}
cluster:
  address: auto
  nodes: 64
  colocate: true
  timeout: 7200
rollout:
  prompts_per_step: 256
  max_new_tokens: 30720
  tp: 32
  quantization: fp8
  sglang:
    attn_dp_size: 16 # DP attention; without it, all 32 ranks of an engine would hold the same KV cache
    ep_size: 32
    moe_a2a_backend: deepep # else FP8 would limit an engine to 16 ranks; Blackwell refuses it with FP8
    moe_dense_tp_size: 1
    # Larger batches would take memory from the KV cache.
    cuda_graph_max_bs_decode: 64
actor:
  tp: 8
  pp: 16
  ep: 32
  deep_ep: true # the experts of a pipeline stage span four nodes
  first_stage_layers: 4
  last_stage_layers: 4
  max_tokens_per_microbatch: 32768
  replay_experts: true
