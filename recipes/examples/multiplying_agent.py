"""An agent of the `openai-agents` framework, with its default client, API and model name."""

from agents import Agent, Runner, function_tool

# A small model needs a worked example of a call.
EXAMPLE = [
    {"role": "user", "content": "What is 7 * 5?"},
    {"type": "function_call", "call_id": "example00", "name": "multiply", "arguments": '{"a": 7, "b": 5}'},
    {"type": "function_call_output", "call_id": "example00", "output": "35"},
    {"role": "assistant", "content": "The answer is 35."},
]


@function_tool
def multiply(a: int, b: int) -> int:
    """Gives a times b."""
    return a * b


agent = Agent(name="calculator", tools=[multiply])


async def run(prompt):
    """Plays one episode. It returns no score, so `reward.function` grades the last reply."""
    await Runner.run(agent, [*EXAMPLE, *prompt.messages])
