# The demo's task, where a sum that all four samples got right sits out later epochs.
extends: demo.yaml
run:
  steps: 11 # the first epoch ends in step 8
data:
  retire_above: 1.0
rollout:
  prompts_per_step: 8
  samples_per_prompt: 4
