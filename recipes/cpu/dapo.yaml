# DAPO on the demo's task: clip-higher, dynamic sampling, the soft overlong penalty and overlong filtering.
extends: demo.yaml
run:
  steps: 8
reward:
  overlong_buffer: 8
  overlong_penalty: 0.5
actor:
  minibatches: 2 # clipping has an effect only from a step's second mini-batch on
algorithm:
  clip_high: 0.28
  dynamic_sampling: true
  max_refills: 2
