# GRPO on counting the circles in a picture. Needs two CPU cores and 8 GB of memory.
model:
  path: HuggingFaceTB/SmolVLM-256M-Instruct
  dtype: float32 # bfloat16 is several times slower on CPUs without instructions for it
  processor: # one tile of 384 pixels a side, in the place of 17 of 512
    do_image_splitting: false
    size: {longest_edge: 384}
    max_image_size: {longest_edge: 384}
    image_seq_len: 36 # a token for each square of 64 pixels
run:
  steps: 25
cluster:
  gpus_per_node: 0
data:
  train: circles:train
  validation: circles:validation
reward:
  function: arithmetic
rollout:
  prompts_per_step: 8
  samples_per_prompt: 8
  max_new_tokens: 4
  sync_bucket_mb: 30
validation:
  samples_per_prompt: 4
actor:
  lr: 4e-6
  stream_update: false # answers are short, so engine and trainer are faster taking turns on all cores
