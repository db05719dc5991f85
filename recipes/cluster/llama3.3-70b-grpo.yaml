# GRPO on 8 nodes of 8 x 80 GB: four train, and four hold an engine each.
extends: base.yaml
model:
  path: meta-llama/Llama-3.3-70B-Instruct
  dimensions:
    meta-llama/Llama-3.3-70B-Instruct:
      model_type: llama
      num_hidden_layers: 80
      hidden_size: 8192
      intermediate_size: 28672
      num_attention_heads: 64
      num_key_value_heads: 8
      vocab_size: 128256
      max_position_embeddings: 131072
cluster:
  address: auto
  nodes: 8
rollout:
  engines: 4
  tp: 8
actor:
  tp: 4
  pp: 4
  vpp: 2
  optimizer_offload: true # frees memory for activations, so that fewer are recomputed
