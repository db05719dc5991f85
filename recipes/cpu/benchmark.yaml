# The demo without validation or checkpoints, for tools/benchmarks/benchmark.py to time.
extends: demo.yaml
run:
  steps: 6
rollout:
  sync: full # on one host, a delta sync takes longer than sending all weights
checkpoint:
  every: 0
data:
  validation: null
validation:
  samples_per_prompt: 1
