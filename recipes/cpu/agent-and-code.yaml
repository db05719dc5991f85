# An `openai-agents` agent and a task of small Python functions, in one run. It needs that package and
# bubblewrap, and its paths start at the root of a checkout: megarl train cpu/agent-and-code
extends: agent.yaml

rollout:
  max_new_tokens: 48

validation:
  max_prompts: 10

tasks:
  products:
    weight: 1
    rollout:
      agent: recipes/examples/multiplying_agent.py:run
      agent_args: null
      max_turns: 2
  sums: null
  functions:
    weight: 1
    data:
      train: recipes/examples/functions-train.jsonl
      validation: recipes/examples/functions-val.jsonl
    reward:
      function: code
    rollout:
      stop: ["\n```\n"] # the end of the code block; the model would go on to explain it
