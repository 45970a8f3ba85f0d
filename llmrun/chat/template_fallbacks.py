"""Makes up for a strict or faulty template: one call at a time, alternating roles, no system role, no new turn."""

import functools
import os
from collections.abc import Iterator, Sequence

from llmrun.chat.messages import Message
from llmrun.chat.template import ChatTemplate

_ANSWER = "zqAnswer"  # a sentinel, which no template prints by itself


def with_one_call_at_a_time(messages: Sequence[Message]) -> list[Message]:
    """Returns the messages with each parallel call after the first moved to a message of its own, before its result."""
    result: list[Message] = []
    deferred_by_id: dict[str, Message] = {}
    for message in messages:
        if calls := message.get("tool_calls"):
            message = message | {"tool_calls": calls[:1]}
            deferred_by_id = {each["id"]: each for each in calls[1:]}
        elif call := deferred_by_id.pop(message.get("tool_call_id", ""), None):
            result.append({"role": "assistant", "content": "", "tool_calls": [call]})
        result.append(message)
    return result


def simpler_forms(messages: Sequence[Message], drops_later_systems: bool) -> Iterator[Sequence[Message]]:
    """Yields the conversation as it is, and then in forms that ever stricter templates accept.

    The original is skipped if the template would accept it but silently drop one of its system messages.
    """
    if not (drops_later_systems and any(each["role"] == "system" for each in messages[1:])):
        yield messages
    leading_systems = next((index for index, each in enumerate(messages) if each["role"] != "system"), len(messages))
    yield _alternating(messages, leading_systems, joins_results=False)
    yield _alternating(messages, leading_systems, joins_results=True)  # Mistral takes no user message after a result
    yield _alternating(messages, kept_systems=0, joins_results=False)


def with_turn_opened(template: ChatTemplate, prompt: str) -> str:
    """Returns the prompt with the start of an assistant's turn added, if the template has ended one and begun none.

    Gemma 4's does so after the result of a call that had text beside it.
    """
    start, end = _turn_markers(template)
    return prompt + start if prompt.endswith(end) else prompt


@functools.lru_cache
def _turn_markers(template: ChatTemplate) -> tuple[str, str]:
    """Returns what begins and what ends an assistant's turn. Both are empty unless the generation prompt begins one."""
    question = template.try_out(add_generation_prompt=False)
    prompt = template.try_out()
    before_answer, _, end = template.try_out({"content": _ANSWER}).partition(_ANSWER)
    if not end.strip() or prompt.endswith(end) or not before_answer.startswith(question):
        return "", ""
    return os.path.commonprefix([prompt, before_answer])[len(question) :], end  # noqa: RUF071 (they are no paths)


def _alternating(messages: Sequence[Message], kept_systems: int, joins_results: bool) -> list[Message]:
    """Joins neighbours of one role. System messages after the first `kept_systems` become the user's.

    With `joins_results`, a user message that follows a tool's result is added to that result.
    """
    result: list[Message] = []
    for index, message in enumerate(messages):
        if message["role"] == "system" and index >= kept_systems:
            message = message | {"role": "user"}
        if not result:
            result.append(message)
            continue
        previous = result[-1]
        joined = {"content": f"{previous['content']}\n\n{message['content']}"}
        if joins_results and previous["role"] == "tool" and message["role"] == "user":
            result[-1] = previous | joined
        elif previous["role"] == message["role"] != "tool" and "tool_calls" not in previous:
            result[-1] = message | joined
        else:
            result.append(message)
    return result
