"""OpenAI's Responses API: `/v1/responses`. One turn of the model is several items there."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from openai.types.responses import FunctionTool, ResponseFunctionToolCall
from openai.types.responses.response_input_item import ItemReference
from openai.types.responses.response_reasoning_item import Content as ReasoningText
from openai.types.shared import Reasoning
from pydantic import BaseModel, BeforeValidator, Field, PositiveInt

from megarl.chat.messages import Message
from megarl.rollout.agents.api_error import APIError, invalid_value
from megarl.rollout.agents.chat_reply import ChatReply, Choice
from megarl.rollout.agents.chat_request import ChatRequest, SentMessage
from megarl.rollout.agents.protocols.parameters import (
    NO_FORCING,
    NO_TOP_LOGPROBS,
    Parameters,
    Unsupported,
    function_tool,
    max_tool_calls,
    validated,
)
from megarl.rollout.agents.protocols.protocol import APIProtocol, Json, event, openai_logprobs


# OpenAI's own types for these three require ids and statuses that its server does not.
class _MessageItem(BaseModel):
    role: Literal["user", "assistant", "system", "developer"]
    content: Any


class _ReasoningItem(BaseModel):
    content: list[ReasoningText] | None = None


class _FunctionOutputItem(BaseModel):
    call_id: str
    output: Any


def _as_items(value: Any) -> Any:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


class _Request(BaseModel):
    model: str = ""
    input: Annotated[list[Json], Field(fail_fast=True), BeforeValidator(_as_items)] = []
    instructions: str = ""
    previous_response_id: str | None = None
    store: bool = True
    tools: Annotated[list[Json], Field(fail_fast=True)] = []
    tool_choice: str = "auto"
    parallel_tool_calls: bool = True
    max_output_tokens: PositiveInt | None = None
    include: Annotated[list[str], Field(fail_fast=True)] = []
    reasoning: Reasoning | None = None
    stream: bool = False
    chat_template_kwargs: Json = {}


PARAMETERS = Parameters(
    _Request,
    ignored={"user", "metadata", "client_metadata", "service_tier", "safety_identifier", "stream_options"}
    | {"prompt_cache_key", "prompt_cache_retention"}
    | {"truncation", "max_tool_calls"},  # no message is ever dropped; the latter limits only hosted tools
    unsupported={
        "tool_choice": Unsupported(["auto", "none"], NO_FORCING),
        "text.format": Unsupported([{"type": "text"}], NO_FORCING),
        "top_logprobs": Unsupported([0], NO_TOP_LOGPROBS),
        "background": Unsupported([False], "wait for the response, which may take any time"),
        "conversation": Unsupported([], "use previous_response_id"),
        "prompt": Unsupported([], "send the text as instructions"),
    },
)


class Responses(APIProtocol):
    def _read(self, body: bytes) -> ChatRequest:
        sent, sampling = PARAMETERS.read(body)
        self._sent = sent
        sent_messages = self._read_items(sent.input)
        earlier = self._store.history(sent.previous_response_id) if sent.previous_response_id else []
        self._history = earlier + [self._normalized(message) for message in sent_messages]
        if not (self._history or sent.instructions):
            raise invalid_value("input", "is empty")
        # As at OpenAI, a response does not inherit the previous one's instructions or tools.
        system: Message = {"role": "system", "content": sent.instructions}
        return ChatRequest(
            model=sent.model,
            messages=[system, *self._history] if sent.instructions else self._history,
            sent_messages=sent_messages,
            tools=[function_tool(_read_tool(tool, index)) for index, tool in enumerate(sent.tools)],
            max_tool_calls=max_tool_calls(sent.tool_choice, is_parallel=sent.parallel_tool_calls),
            max_tokens=sent.max_output_tokens,
            stream=sent.stream,
            ignored_sampling=sampling,
            logprobs="message.output_text.logprobs" in sent.include,
            template_arguments=sent.chat_template_kwargs,
            reasoning_effort=sent.reasoning.effort if sent.reasoning else None,
        )

    def _read_items(self, items: list[Json]) -> list[SentMessage]:
        """Joins the reasoning, the text and the calls of each of the model's turns into one message."""
        messages: list[SentMessage] = []
        for index, item in enumerate(items):
            part = self._read_item(item, index)
            last = messages[-1].fields if messages else {}
            if not _is_same_turn(last, part.fields):
                messages.append(part)
            elif "tool_calls" in last and "tool_calls" in part.fields:
                last["tool_calls"] += part.fields["tool_calls"]
            else:
                last |= part.fields
        for _, fields in messages:
            fields.setdefault("content", "")
        return messages

    def _read_item(self, item: Json, index: int) -> SentMessage:
        param = f"input.{index}"
        match item.get("type") or ("message" if "role" in item else "item_reference"):
            case "message":
                return SentMessage(f"{param}.content", dict(validated(_MessageItem, item, param)))
            case "reasoning":  # a summary is not what the model wrote, so only the full text counts
                text = "".join(part.text for part in validated(_ReasoningItem, item, param).content or ())
                return SentMessage(param, {"role": "assistant", "reasoning_content": text})
            case "function_call":
                call = validated(ResponseFunctionToolCall, item, param)
                function = {"name": call.name, "arguments": call.arguments}
                calls = [{"id": call.call_id, "type": "function", "function": function}]
                return SentMessage(param, {"role": "assistant", "tool_calls": calls})
            case "function_call_output":
                result = validated(_FunctionOutputItem, item, param)
                fields = {"role": "tool", "content": result.output, "tool_call_id": result.call_id}
                return SentMessage(f"{param}.output", fields)
            case "item_reference":
                item_id = validated(ItemReference, item, param).id
                return self._read_item(self._store.item(item_id, f"{param}.id"), index)
            case other:
                raise invalid_value(f"{param}.type", f"{other!r:.50} is not supported; use function tools")

    def reply_body(self, reply: ChatReply) -> Json:
        (choice,) = reply.choices
        sent = self._sent
        response_id = f"resp_{reply.id}"
        output = list(self._output_items(choice, reply.id))
        if sent.store:
            self._store.add(response_id, [*self._history, choice.turn.message()], output)
        echoed = {"model", "previous_response_id", "tools", "tool_choice", "parallel_tool_calls"}
        return sent.model_dump(include={*echoed, "max_output_tokens"}) | {
            "id": response_id,
            "object": "response",
            "created_at": reply.created,
            "status": "incomplete" if choice.is_cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if choice.is_cut else None,
            "error": None,
            "output": output,
            "usage": {
                "input_tokens": reply.input_tokens,
                "input_tokens_details": {"cached_tokens": 0},
                "output_tokens": reply.output_tokens,
                "output_tokens_details": {"reasoning_tokens": 0},  # required, but not counted apart
                "total_tokens": reply.input_tokens + reply.output_tokens,
            },
        }

    def _output_items(self, choice: Choice, reply_id: str) -> Iterator[Json]:
        turn = choice.turn
        if turn.reasoning:
            parts: list[Json] = [{"type": "reasoning_text", "text": turn.reasoning}]
            yield {"type": "reasoning", "id": f"rs_{reply_id}", "summary": [], "content": parts}
        if turn.content or not turn.calls:
            text = {"type": "output_text", "text": turn.content, "annotations": []}
            yield {
                "type": "message",
                "id": f"msg_{reply_id}",
                "role": "assistant",
                "status": "incomplete" if choice.is_cut else "completed",
                "content": [text | {"logprobs": openai_logprobs(choice)}],
            }
        for index, call in enumerate(turn.message().get("tool_calls", ())):
            ids = {"id": f"fc_{reply_id}{index}", "call_id": call["id"]}
            yield {"type": "function_call", "status": "completed", **ids, **call["function"]}

    def reply_events(self, reply: ChatReply) -> Iterator[str]:
        response = self.reply_body(reply)
        begun: Json = {"status": "in_progress", "incomplete_details": None, "output": [], "usage": None}
        events: list[tuple[str, Json]] = [
            (kind, {"response": response | begun}) for kind in ("created", "in_progress")
        ]
        for index, item in enumerate(response["output"]):
            events += [(kind, data | {"output_index": index}) for kind, data in _item_events(item)]
        events.append((response["status"], {"response": response}))
        for number, (kind, data) in enumerate(events):
            yield event({"type": f"response.{kind}", "sequence_number": number} | data)

    def token_count_body(self, tokens: int) -> Json:
        return {"object": "response.input_tokens", "input_tokens": tokens}

    @classmethod
    def error_event(cls, error: APIError) -> str:
        body = cls.error_body(error)  # OpenAI's client raises only if the event has the key `error`
        return event(body["error"] | {"type": "error", "sequence_number": 0} | body)


def _is_same_turn(message: Json, part: Json) -> bool:
    """A turn begins with its reasoning, and has one text. Clients put that before or after its calls."""
    if not message.get("role") == part["role"] == "assistant" or "reasoning_content" in part:
        return False
    return not ("content" in message and "content" in part)


def _read_tool(tool: Json, index: int) -> Json:
    if tool.get("type") != "function":
        raise invalid_value(f"tools.{index}.type", "only function tools are supported, which the agent runs")
    return validated(FunctionTool, tool, "tools", index).model_dump(
        include={"name", "description", "parameters"}
    )


def _item_events(item: Json) -> Iterator[tuple[str, Json]]:
    where: Json = {"item_id": item["id"]}
    if item["type"] == "function_call":
        yield "output_item.added", {"item": item | {"status": "in_progress", "arguments": ""}}
        yield "function_call_arguments.delta", where | {"delta": item["arguments"]}
        yield "function_call_arguments.done", where | {"name": item["name"], "arguments": item["arguments"]}
    else:
        (part,) = item["content"]
        where |= {"content_index": 0}
        logprobs = {"logprobs": part["logprobs"]} if "logprobs" in part else {}
        yield "output_item.added", {"item": item | {"status": "in_progress", "content": []}}
        yield "content_part.added", where | {"part": part | {"text": ""} | dict.fromkeys(logprobs, ())}
        yield f"{part['type']}.delta", where | logprobs | {"delta": part["text"]}
        yield f"{part['type']}.done", where | logprobs | {"text": part["text"]}
        yield "content_part.done", where | {"part": part}
    yield "output_item.done", {"item": item}
