"""Makes chunks of an engine's steps, and at the end a Reply."""

from dataclasses import dataclass, field

from llmrun.chat.output_parser import Outline, OutputParser
from llmrun.engine.protocol import Finish, Step
from llmrun.outputs import Choice, Chunk, Reply, Timings, ToolCall, Usage
from llmrun.runtime.lifecycle.request_state import CANCELLED


@dataclass
class _Choice:
    reader: OutputParser | None = None
    chunks: list[Chunk] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    reasoning_tokens: int = 0
    finish: Finish = CANCELLED

    def whole(self) -> Choice:
        pieces = [piece for chunk in self.chunks for piece in chunk.tool_calls]
        calls = (
            ToolCall(first.id, first.name, "".join(each.arguments for each in pieces if each.index == first.index))
            for first in pieces
            if first.id and first.name
        )
        return Choice(
            "".join(chunk.text for chunk in self.chunks),
            (self.chunks and self.chunks[-1].finish_reason) or CANCELLED.reason,
            tuple(self.tokens),
            tuple(each for chunk in self.chunks for each in chunk.logprobs),
            "".join(chunk.reasoning for chunk in self.chunks),
            tuple(calls),
            self.finish.stop,
            self.reasoning_tokens,
        )


class OutputProcessor:
    def __init__(self, choices: int, seed: int, schema: object, top_logprobs: int) -> None:
        self.top_logprobs = top_logprobs
        self.choices, self._seed, self._schema = choices, seed, schema
        self.outline = Outline()  # a reload may change it until the first step
        self.prompt_tokens = 0
        self._choices = [_Choice() for _ in range(choices)]

    def add(self, step: Step) -> Chunk:
        choice, reason = self._choices[step.choice], step.finish.reason if step.finish else None
        if not choice.chunks and self.outline.markers:
            choice.reader = OutputParser(self.outline)
        if step.token is not None:
            choice.tokens.append(step.token)
        choice.finish = step.finish or choice.finish
        if reader := choice.reader:
            parts = reader.feed(step.text, "length" if step.finish and step.finish.stop else reason)
            reason = "tool_calls" if reason == "stop" and reader.has_called else reason
            chunk = Chunk(step.choice, parts.text, step.logprobs, reason, parts.reasoning, tuple(parts.calls))
            choice.reasoning_tokens = len(choice.tokens) if parts.reasoning else choice.reasoning_tokens
        else:
            chunk = Chunk(step.choice, step.text, step.logprobs, reason)
        choice.chunks.append(chunk)
        return chunk

    def reply(self) -> Reply:
        choices, finishes = tuple(each.whole() for each in self._choices), [each.finish for each in self._choices]
        usage = Usage(self.prompt_tokens, sum(len(choice.tokens) for choice in choices), finishes[0].cached_tokens)
        prefill_s, decode_s = finishes[0].prefill_s, max(finish.decode_s for finish in finishes)
        decoded = sum(max(0, len(choice.tokens) - 1) for choice in choices)  # the first token comes with the prompt
        prefill_speed = (usage.prompt_tokens - usage.cached_tokens) / prefill_s if prefill_s else 0.0
        drafts = sum(each.draft_tokens for each in finishes), sum(each.draft_tokens_accepted for each in finishes)
        timings = Timings(prefill_s, decode_s, prefill_speed, decoded / decode_s if decode_s else 0.0, *drafts)
        return Reply(choices, usage, timings, self._seed, finishes[0].prompt_logprobs, self._schema)
