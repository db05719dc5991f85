# The demo's steps alone, as tools/benchmarks/benchmark.py times them.
extends: demo.yaml
run:
  steps: 8
rollout:
  sync: full # on one host, finding the changes takes longer than sending everything
checkpoint:
  every: 0
data:
  validation: null
validation:
  samples_per_prompt: 1
