# Tool calling: the model learns to hand two-digit products to a calculator and report the result.
extends: demo.yaml

run:
  steps: 15

data:
  train: products:train
  validation: products:validation
  max_prompt_tokens: 128

reward:
  function: null # the environment gives the reward

rollout:
  environment: megarl.envs.calculator:Calculator
  max_turns: 2
  max_new_tokens: 48 # a call, the result and the answer take about 42 tokens
