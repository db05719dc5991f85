# Five ways to treat responses that hit the cap (max_new_tokens), on a task that needs long answers.
# `python tools/sums_study.py` warms the model up, runs this sweep and draws the figures.
#
# A solution that adds one number a step takes 6 tokens for each number after the first, so it is truncated
# on sums of six or more. Adding two or three numbers a step is shorter, but more often wrong.
#
# Hypotheses, written before any arm was compared:
#   1. `filtered` ends more accurate than `no-filtering`, which teaches the model to hurry. The gap grows with
#      the number of terms.
#   2. `filtered-voting` lies between the two: cut rows still favour the hurried ones beside them.
#   3. `soft-penalty` gives the shortest responses, and the lowest accuracy on eight numbers.
#   4. `filtered-loops` differs from `filtered` only if over 1% of the responses loop.
#
# Analysis: validation accuracy after the last step, at a cap that cuts no worked solution. Each arm's
# difference from `no-filtering` gets the 95% interval of `megarl report`, over seeds and prompts. The one test
# is `filtered` over all prompts; the other arms and the difficulties describe. No run is left out or repeated.
model:
  path: runs/sums/warm
  dtype: float32
  dimensions:
    runs/sums/warm:
      model_type: llama
      num_hidden_layers: 3
      hidden_size: 96
      intermediate_size: 288
      num_attention_heads: 4
      vocab_size: 96
      max_position_embeddings: 256
run:
  dir: runs/sums/arms
  steps: 30
checkpoint:
  every: 0
cluster:
  gpus_per_node: 0
  env: {OMP_NUM_THREADS: 1} # two runs share the cores
data:
  train: sums:train
  validation: sums:validation
  chat_template: false
reward:
  function: arithmetic
  workers: 1
rollout:
  prompts_per_step: 12
  samples_per_prompt: 8
  max_new_tokens: 28
validation:
  before_training: false # all arms start from one model, which is evaluated once
  max_new_tokens: 96
  samples_per_prompt: 6
actor:
  lr: 3e-4
  stream_update: false
sweep:
  arms:
    no-filtering: {}
    filtered-voting:
      mask: {overlong_filtering: true, keep_in_baseline: [truncated]}
    filtered:
      mask: {overlong_filtering: true}
    soft-penalty:
      reward: {overlong_buffer: 8}
    filtered-loops:
      mask: {overlong_filtering: true, train_on_loops: true}
  seeds: [0, 1, 2, 3, 4]
  parallel: 2
  final: [val/reward/accuracy, val/response_length, val/truncated_fraction]
  mean: [rollout/truncated_fraction, rollout/looping_fraction]
