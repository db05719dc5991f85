# The arms of overlong.yaml on the 72B DAPO recipe: twelve runs, one at a time, on 16 nodes of 8 x 80 GB.
extends: ../cluster/qwen2.5-72b-dapo.yaml
reward:
  overlong_buffer: 0
  overlong_penalty: null
mask:
  overlong_filtering: false
sweep:
  arms:
    no-filtering: {}
    filtered-voting:
      mask: {overlong_filtering: true, keep_in_baseline: [truncated]}
    filtered:
      mask: {overlong_filtering: true}
    soft-penalty:
      reward: {overlong_buffer: 4096, overlong_penalty: 0.5} # as strong as in DAPO
  seeds: [0, 1, 2]
  final: [val/reward/accuracy, val/truncated_fraction, val/response_length]
  mean: [reward/mean, rollout/truncated_fraction]
