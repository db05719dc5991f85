# PPO on 12 nodes of 8 x 80 GB: four each for the actor, the critic and the engines.
extends: llama3.3-70b-grpo.yaml
cluster:
  nodes: 12
rollout:
  prompts_per_step: 512
  samples_per_prompt: 4
algorithm:
  estimator: gae
critic:
  tp: 4
  pp: 4
  vpp: 2
  optimizer_offload: true
  lr: 5e-6
  warmup_steps: 10
  max_tokens_per_microbatch: 10240
  recompute: auto
  overlap_grad_reduce: true
