# DAPO on the demo's task: clip-higher, dynamic sampling, the soft penalty and overlong filtering.
extends: demo.yaml
run:
  steps: 8
reward:
  overlong_buffer: 8
  overlong_penalty: 0.5
actor:
  minibatches: 2 # clipping acts from a step's second update on
algorithm:
  clip_high: 0.28
  dynamic_sampling: true
  max_refills: 2
