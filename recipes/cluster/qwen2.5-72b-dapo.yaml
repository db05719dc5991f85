# DAPO with responses of 20k tokens, on 16 nodes of 8 x 80 GB: eight train while eight generate.
extends: base.yaml
model:
  path: Qwen/Qwen2.5-72B-Instruct
  dimensions:
    Qwen/Qwen2.5-72B-Instruct:
      model_type: qwen2
      num_hidden_layers: 80
      hidden_size: 8192
      intermediate_size: 29568
      num_attention_heads: 64
      num_key_value_heads: 8
      vocab_size: 152064
      max_position_embeddings: 32768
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
  engines: 8
  tp: 8
actor:
  tp: 8
  pp: 4
  vpp: 2
  minibatches: 8
  overlap_param_gather: true # helps between mini-batches; after the last, the weight sync must wait
  lr_warmup_steps: 20
  max_tokens_per_microbatch: 22528
algorithm:
  clip_high: 0.28
  dynamic_sampling: true
