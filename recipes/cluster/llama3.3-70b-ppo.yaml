# PPO on 12 nodes of 8 x 80 GB: six for the critic, and six for the actor with its colocated engines.
extends: llama3.3-70b-grpo.yaml
cluster:
  nodes: 12
  colocate: true
rollout:
  engines: 6
  prompts_per_step: 512
  samples_per_prompt: 4
actor:
  dp: 3
algorithm:
  estimator: gae
critic:
  dp: 3
  tp: 4
  pp: 4
  vpp: 2
  optimizer_offload: true
  lr: 5e-6
  warmup_steps: 10
  max_tokens_per_microbatch: 10240
  recompute: auto
  overlap_grad_reduce: true
