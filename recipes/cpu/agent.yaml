# An agent that calls a tool through the OpenAI API, mixed with a single-turn task of one-digit sums.
extends: demo.yaml

run:
  steps: 10

data:
  train: null # each task has its own data
  validation: null

validation:
  max_prompts: 20

tasks:
  products:
    weight: 3
    data:
      train: products:train
      validation: products:validation
      max_prompt_tokens: 128
      chat_template_args:
        # SmolLM2's own template ignores tools. This one writes calls as `[multiply(a=7, b=5)]`.
        chat_template: |-
          {% if tools %}
          <|im_start|>system
          Tools:{% for tool in tools %} {{ tool.function.name }}({{ tool.function.parameters.properties | join(', ') }}){% endfor %}<|im_end|>
          {% endif %}
          {% for message in messages %}
          <|im_start|>{{ 'user\nResult: ' if message.role == 'tool' else message.role + '\n' }}{{ message.content }}
          {%- for call in message.tool_calls %}
          [{{ call.function.name }}(
            {%- for name, value in call.function.arguments.items() %}{{ ', ' if not loop.first }}{{ name }}={{ value | tojson }}{% endfor -%}
          )]
          {%- endfor %}<|im_end|>
          {% endfor %}
          {{- '<|im_start|>assistant\n' if add_generation_prompt }}
    rollout:
      agent: megarl.envs.calculator_agent:run
      agent_args: {max_turns: 2}
      max_new_tokens: 48 # a call, the result and the answer take 41 tokens
  sums:
    weight: 1
    data:
      train: arithmetic:train
      validation: arithmetic:validation
