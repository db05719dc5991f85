# PPO on the demo's task, with a critic that starts from the same model.
extends: demo.yaml
run:
  steps: 12
algorithm:
  estimator: gae
critic:
  lr: 2e-5
  warmup_steps: 2
