# Four ways to treat truncated responses. Over a third of the untrained model's hit max_new_tokens.
extends: ../cpu/demo.yaml
run:
  steps: 10
checkpoint:
  every: 0
mask:
  overlong_filtering: false
  keep_in_baseline: []
sweep:
  arms:
    no-filtering: {}
    filtered-voting:
      mask: {overlong_filtering: true, keep_in_baseline: [truncated]}
    filtered:
      mask: {overlong_filtering: true}
    soft-penalty:
      reward: {overlong_buffer: 8}
  seeds: [0, 1, 2]
  final: [val/reward/accuracy, val/truncated_fraction, val/response_length]
  mean: [reward/mean, rollout/truncated_fraction]
