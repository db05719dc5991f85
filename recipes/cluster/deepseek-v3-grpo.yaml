# GRPO on 64 nodes of 8 x 80 GB. The actor is colocated with 32 engines of two nodes each.
# The published weights are FP8. The actor trains in bfloat16, and quantises them again in each weight sync.
extends: base.yaml
model:
  path: deepseek-ai/DeepSeek-V3
  dimensions:
    deepseek-ai/DeepSeek-V3:
      model_type: deepseek_v3
      num_hidden_layers: 61
      first_k_dense_replace: 3
      hidden_size: 7168
      intermediate_size: 18432
      num_attention_heads: 128
      num_key_value_heads: 128
      q_lora_rank: 1536
      kv_lora_rank: 512
      qk_nope_head_dim: 128
      qk_rope_head_dim: 64
      v_head_dim: 128
      moe_intermediate_size: 2048
      n_routed_experts: 256
      n_shared_experts: 1
      num_experts_per_tok: 8
      n_group: 8
      topk_group: 4
      vocab_size: 129280
      max_position_embeddings: 163840
      rope_scaling: {type: yarn, factor: 40, original_max_position_embeddings: 4096, mscale: 1.0, mscale_all_dim: 1.0}
cluster:
  address: auto
  nodes: 64
  colocate: true
  timeout: 7200
rollout:
  prompts_per_step: 256
  tp: 16
  quantization: fp8
  sglang:
    attn_dp_size: 8 # DP attention; without it, all 16 ranks of an engine would hold the same KV cache
    ep_size: 16
    # Larger batches would take memory from the KV cache.
    cuda_graph_max_bs_decode: 64
    chunked_prefill_size: 4096
actor:
  tp: 4
  pp: 16
  ep: 32
  deep_ep: true # the experts of a pipeline stage span four nodes
  first_stage_layers: 3 # the dense layers
  last_stage_layers: 2
  replay_experts: true
