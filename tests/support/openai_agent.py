"""Agents as users write them, and a vocabulary in which a random model often calls their tool."""

import json
import shutil

import openai

from megarl.envs.calculator_agent import TOOLS

TEMPLATE = (
    "<s> {{ tools[0].function.name if tools }} "
    "{% for m in messages %}w5 {{ m.content }} {% for c in m.tool_calls %}"
    '<tool_call>{"name": "multiply", "arguments": {{ c.function.arguments | tojson }}}</tool_call> '
    "{% endfor %}</s> {% endfor %}{{ 'w5' if add_generation_prompt }}"
)
TURNS = 3


def with_calls(folder, copy, words=range(50, 60)):
    """A copy of a tiny model in which each of these words is a whole call, with JSON that has no spaces."""
    shutil.copytree(folder, copy)
    tokenizer = json.loads((copy / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    for i in words:
        call = f'<tool_call>{{"name":"multiply","arguments":{{"b":{i},"a":2}}}}</tool_call>'
        vocabulary[call] = vocabulary.pop(f"w{i}")
    (copy / "tokenizer.json").write_text(json.dumps(tokenizer))
    (copy / "chat_template.jinja").write_text(TEMPLATE)
    return copy


async def plain(prompt, base_url, api_key, stream):
    """Ends by handing a summary to a sub-agent, which makes a second row."""
    messages, calls = prompt.messages, 0
    async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        for _ in range(TURNS - 1):
            options = {
                "model": "any",
                "messages": messages,
                "tools": TOOLS,
                "max_tokens": 8,
                "temperature": 0,
            }
            if stream:
                text, made = "", []
                async for chunk in await client.chat.completions.create(stream=True, **options):
                    text += chunk.choices[0].delta.content or ""
                    made += chunk.choices[0].delta.tool_calls or []
            else:
                message = (await client.chat.completions.create(**options)).choices[0].message
                text, made = message.content, message.tool_calls or []
            messages.append({"role": "assistant", "content": text, "tool_calls": [c.to_dict() for c in made]})
            results = [{"role": "tool", "tool_call_id": call.id, "content": "w6"} for call in made]
            messages += results or [{"role": "user", "content": "w7"}]
            calls += len(made)
        await client.chat.completions.create(
            model="any", messages=[{"role": "user", "content": "w8"}], max_tokens=4
        )
    return {"score": calls, "calls": calls}
