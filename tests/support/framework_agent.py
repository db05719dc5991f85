"""An agent of the `openai-agents` framework."""

import contextlib

import agents
import openai

agents.set_tracing_disabled(True)
agents.set_trace_processors([])


async def run(prompt, base_url, api_key):
    products = []

    @agents.function_tool
    def multiply(a: int, b: int) -> str:
        """Gives a times b."""
        products.append(a * b)
        return "w6"

    async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        model, settings = agents.OpenAIChatCompletionsModel("any", client), agents.ModelSettings(max_tokens=8)
        agent = agents.Agent(
            "calculator", instructions="w9", tools=[multiply], model=model, model_settings=settings
        )
        with contextlib.suppress(agents.MaxTurnsExceeded):
            await agents.Runner.run(agent, prompt.messages, max_turns=3)
    return {"score": len(products), "calls": len(products)}
