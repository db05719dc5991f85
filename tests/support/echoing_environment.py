"""An environment that answers each call with its name and its arguments."""

from megarl.envs import Step
from tests.support.published_templates import TOOLS


class EchoingEnvironment:
    tools = TOOLS

    async def reset(self, prompt):
        return prompt.messages

    async def step(self, turn):
        results = [
            {"role": "tool", "tool_call_id": c.id, "content": f"{c.name} got {list(c.arguments.values())}"}
            for c in turn.tool_calls
        ]
        return Step(results or None)
