"""An agent of the `openai-agents` framework, which is told nothing of the endpoint."""

import contextlib

import agents


async def run(prompt, max_tokens=8, stream=False):
    products = []

    @agents.function_tool
    def multiply(a: int, b: int) -> str:
        """Gives a times b."""
        products.append(a * b)
        return "w6"

    settings = agents.ModelSettings(max_tokens=max_tokens)
    agent = agents.Agent("calculator", instructions="w9", tools=[multiply], model_settings=settings)
    with contextlib.suppress(agents.MaxTurnsExceeded):
        if stream:
            async for _ in agents.Runner.run_streamed(agent, prompt.messages, max_turns=3).stream_events():
                pass
        else:
            await agents.Runner.run(agent, prompt.messages, max_turns=3)
    return {"score": len(products), "calls": len(products)}
