# GRPO with LoRA on one node of 8 x 80 GB: four GPUs train, and four sample asynchronously.
extends: llama3.3-70b-grpo.yaml
cluster:
  address: null
  nodes: 1
rollout:
  engines: 1
  tp: 4
  prompts_per_step: 16
  samples_per_prompt: 8
  max_staleness: 1
  order: ready # in a batch this small, the one longest response would hold up every step
validation:
  samples_per_prompt: 2
actor:
  lora_rank: 32
  lr: 1e-5 # LoRA needs about ten times the learning rate of full training
  tp: 4
  pp: 1
  vpp: 1
  optimizer_offload: false
