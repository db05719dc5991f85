# GRPO on problems with images, on 16 nodes of 8 x 80 GB. The actor is colocated with eight engines of two nodes
# each. The vision tower is frozen. Bring the data: rows with an `images` column, such as verl's Geometry3K.
extends: qwen3-235b-a22b-grpo.yaml
model:
  path: Qwen/Qwen3-VL-235B-A22B-Instruct
  processor:
    max_pixels: 1048576 # an image takes at most 1,024 of the prompt's 2,048 tokens
  dimensions:
    Qwen/Qwen3-VL-235B-A22B-Instruct:
      model_type: qwen3_vl_moe
      text_config:
        num_hidden_layers: 94
        hidden_size: 4096
        num_attention_heads: 64
        num_key_value_heads: 4
        vocab_size: 151936
        max_position_embeddings: 262144
        head_dim: 128
        moe_intermediate_size: 1536
        num_experts: 128
        num_experts_per_tok: 8
      vision_config:
        depth: 27
        hidden_size: 1152
        intermediate_size: 4304
        num_heads: 16
        out_hidden_size: 4096
        deepstack_visual_indexes: [8, 16, 24]
      tie_word_embeddings: false
data:
  train: data/geometry/train.parquet
  validation: data/geometry/test.parquet
actor:
  pp: 4 # a sync holds two buckets of every stage, and here a layer's experts are one tensor of 3 GiB
  ep: 32
  first_stage_layers: 24
  last_stage_layers: 22
