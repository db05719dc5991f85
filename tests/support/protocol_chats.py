"""One conversation, held through each protocol's real client in the way that its users write it.

Each sends back whatever it was handed, untouched.
"""

import functools
import json
from typing import NamedTuple

from openai.lib.streaming.chat import ChatCompletionStreamState

SCHEMA = {"type": "object", "properties": {"b": {"type": "integer"}, "a": {"type": "integer"}}}
ABOUT = {"name": "multiply", "description": "Gives a times b."}


class Turn(NamedTuple):
    text: str
    reasoning: str = ""
    calls: tuple = ()  # the arguments of each
    is_cut: bool = False


class Chat:
    def __init__(self, clients, *, stream, system=None, tools=False):
        """`clients` has OpenAI's as `client`, and Anthropic's as `anthropic`."""
        self.clients, self.stream, self.system, self.tools = clients, stream, system, tools
        self.history = []
        self.call_ids = []
        self.usage = None  # the input and output tokens of the last turn

    def add(self, role, text):
        self.history.append({"role": role, "content": text})
        return self


class ChatCompletions(Chat):
    def add_results(self, text):
        self.history += [{"role": "tool", "tool_call_id": id, "content": text} for id in self.call_ids]

    async def turn(self, model="any", **options):
        system = [{"role": "system", "content": self.system}] if self.system else []
        options |= {"model": model, "messages": system + self.history}
        if self.tools:
            options["tools"] = [{"type": "function", "function": {"parameters": SCHEMA} | ABOUT}]
        create = self.clients.client.chat.completions.create
        if self.stream:
            state = ChatCompletionStreamState()
            async for chunk in await create(stream=True, stream_options={"include_usage": True}, **options):
                state.handle_chunk(chunk)
            reply = state.current_completion_snapshot
        else:
            reply = await create(**options)
        (choice,) = reply.choices
        message, calls = choice.message, choice.message.tool_calls or []
        self.history.append(message)
        self.call_ids = [call.id for call in calls]
        self.usage = (reply.usage.prompt_tokens, reply.usage.completion_tokens)
        arguments = tuple(json.loads(call.function.arguments) for call in calls)
        reasoning = getattr(message, "reasoning_content", "")
        return Turn(message.content or "", reasoning, arguments, choice.finish_reason == "length")


class Responses(Chat):
    def __init__(self, clients, *, sends="items", **options):
        super().__init__(clients, **options)
        self.sends = sends
        self.previous = None

    def add_results(self, text):
        self.history += [
            {"type": "function_call_output", "call_id": i, "output": text} for i in self.call_ids
        ]

    async def turn(self, model="any", max_tokens=None, **options):
        options |= {"model": model, "input": self.history, "instructions": self.system}
        options |= {"previous_response_id": self.previous, "max_output_tokens": max_tokens}
        if self.tools:
            options["tools"] = [{"type": "function", "strict": True, "parameters": SCHEMA} | ABOUT]
        if self.stream:
            async with self.clients.client.responses.stream(**options) as stream:
                events = [event async for event in stream]
            reply = events[-1].response
            deltas = [event for event in events if event.type == "response.output_text.delta"]
            assert "".join(event.snapshot for event in deltas) == reply.output_text
        else:
            reply = await self.clients.client.responses.create(**options)
        if self.sends == "previous_response_id":
            self.history, self.previous = [], reply.id
        elif self.sends == "references":
            self.history += [{"type": "item_reference", "id": item.id} for item in reply.output]
        else:
            self.history += reply.output
        calls = [item for item in reply.output if item.type == "function_call"]
        self.call_ids = [call.call_id for call in calls]
        self.usage = (reply.usage.input_tokens, reply.usage.output_tokens)
        reasoning = "".join(item.content[0].text for item in reply.output if item.type == "reasoning")
        arguments = tuple(json.loads(call.arguments) for call in calls)
        return Turn(reply.output_text, reasoning, arguments, reply.status == "incomplete")


class Messages(Chat):
    def add_results(self, text):
        results = [{"type": "tool_result", "tool_use_id": id, "content": text} for id in self.call_ids]
        self.add("user", results)

    async def turn(self, model="any", max_tokens=1000, **options):
        options |= {"model": model, "messages": self.history, "max_tokens": max_tokens}
        if self.system:
            options["system"] = self.system
        if self.tools:
            options["tools"] = [{"input_schema": SCHEMA} | ABOUT]
        if self.stream:
            async with self.clients.anthropic.messages.stream(**options) as stream:
                reply = await stream.get_final_message()
        else:
            reply = await self.clients.anthropic.messages.create(**options)
        self.add("assistant", reply.content)
        calls = [block for block in reply.content if block.type == "tool_use"]
        self.call_ids = [call.id for call in calls]
        self.usage = (reply.usage.input_tokens, reply.usage.output_tokens)
        text = "".join(block.text for block in reply.content if block.type == "text")
        reasoning = "".join(block.thinking for block in reply.content if block.type == "thinking")
        return Turn(text, reasoning, tuple(call.input for call in calls), reply.stop_reason == "max_tokens")


PROTOCOLS = {"chat": ChatCompletions, "responses": Responses, "messages": Messages}
CHATS = {
    f"{name}{' streamed' * stream}": functools.partial(kind, stream=stream)
    for name, kind in PROTOCOLS.items()
    for stream in (False, True)
}
CHATS["previous_response_id"] = functools.partial(Responses, stream=True, sends="previous_response_id")
CHATS["references"] = functools.partial(Responses, stream=False, sends="references")
