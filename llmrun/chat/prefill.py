"""Continues a conversation's final assistant message: its text becomes the start of the reply, in the prompt."""

from dataclasses import dataclass

from llmrun.chat.chat_request import ChatRequest
from llmrun.chat.messages import Message
from llmrun.chat.reasoning import ReasoningFormat
from llmrun.errors import ArgumentError


@dataclass(frozen=True)
class Prefill:
    """Holds the start of a reply. The model goes on with its answer if it has one, and else with its reasoning."""

    thought: str | None = None
    answer: str | None = None


def split_prefill(request: ChatRequest, reasoning: ReasoningFormat | None) -> tuple[list[Message], Prefill]:
    """Returns the messages to render, and the start of the reply. Raises ArgumentError if it can't be continued."""
    if not request.continue_final_message:
        return list(request.messages), Prefill()
    *earlier, final = request.messages
    if final["role"] != "assistant" or not earlier:
        raise ArgumentError("Only an assistant's message after a question can be continued. End with one.")
    if "tool_calls" in final:
        raise ArgumentError("A message with tool calls can't be continued. Add the calls' results after it.")
    prefill = _prefill_of(final, reasoning)
    if prefill.answer and request.response_format:
        raise ArgumentError("An answer that has begun can be continued only with no schema, regex or grammar.")
    return earlier, prefill


def _prefill_of(message: Message, reasoning: ReasoningFormat | None) -> Prefill:
    """Reads the reasoning from its own field, or from the model's markers at the start of the content."""
    content = message["content"]
    if not reasoning:
        return Prefill(answer=content or None)
    if "reasoning_content" in message or not content.lstrip().startswith(reasoning.open):
        return Prefill(message.get("reasoning_content"), content or None)
    thought, is_closed, answer = content.lstrip().removeprefix(reasoning.open).lstrip().partition(reasoning.close)
    if not is_closed:
        return Prefill(thought)
    return Prefill(thought.rstrip(), answer.lstrip())
