# DAPO with responses of 20k tokens, on 16 nodes of 8 x 80 GB: four train while twelve generate.
extends: base.yaml
model:
  path: zai-org/GLM-4.5-Air
  dimensions:
    zai-org/GLM-4.5-Air:
      model_type: glm4_moe
      num_hidden_layers: 46
      first_k_dense_replace: 1
      hidden_size: 4096
      intermediate_size: 10944
      num_attention_heads: 96
      num_key_value_heads: 8
      head_dim: 128
      attention_bias: true
      partial_rotary_factor: 0.5
      moe_intermediate_size: 1408
      n_routed_experts: 128
      n_shared_experts: 1
      num_experts_per_tok: 8
      vocab_size: 151552
      max_position_embeddings: 131072
cluster:
  address: auto
  nodes: 16
  timeout: 7200
reward:
  overlong_buffer: 4096
  overlong_penalty: 0.5 # DAPO subtracts 1 from rewards of -1 or 1; these rewards have half that range
rollout:
  prompts_per_step: 256
  max_new_tokens: 20480
  max_staleness: 1
  engines: 12
  tp: 8
actor:
  tp: 4
  pp: 4
  ep: 8
  first_stage_layers: 11
  last_stage_layers: 11
  minibatches: 8
  lr_warmup_steps: 20
  max_tokens_per_microbatch: 22528
  replay_experts: true
algorithm:
  clip_high: 0.28
  dynamic_sampling: true
