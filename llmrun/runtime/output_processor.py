"""Turns an engine's steps into the chunks of a stream, and at the end into a Reply. It runs on the reader's thread."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from llmrun.chat.output_parser import Outline, OutputParser
from llmrun.engine.protocol import Accepted, Finish, Step
from llmrun.outputs import Choice, Chunk, Reply, Timings, ToolCall, Usage
from llmrun.runtime.lifecycle.request_state import CANCELLED


@dataclass
class _ChoiceOutput:
    """Collects one choice. Its parser separates reasoning and tool calls from the text, where there can be any."""

    parser: OutputParser | None = None
    chunks: list[Chunk] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    reasoning_tokens: int = 0
    finish: Finish = CANCELLED  # until the engine says otherwise

    def add(self, step: Step) -> Chunk:
        tokens = () if step.token is None else (step.token,)
        self.tokens += tokens
        reason = None
        if step.finish:
            self.finish = step.finish
            reason = step.finish.reason
        if self.parser:
            chunk = self._parsed(self.parser, step, reason, tokens)
        else:
            chunk = Chunk(step.choice, step.text, step.logprobs, reason, tokens=tokens)
        self.chunks.append(chunk)
        return chunk

    def whole(self) -> Choice:
        return replace(choice_of(self.chunks), stop=self.finish.stop, reasoning_tokens=self.reasoning_tokens)

    def _parsed(self, parser: OutputParser, step: Step, reason: str | None, tokens: tuple[int, ...]) -> Chunk:
        # To the parser, a reply that a stop string has ended is cut off, like one that ran out of tokens.
        has_hit_stop_string = step.finish is not None and bool(step.finish.stop)
        parts = parser.feed(step.text, "length" if has_hit_stop_string else reason)
        if reason == "stop" and parser.has_called:
            reason = "tool_calls"
        if parts.reasoning:
            self.reasoning_tokens = len(self.tokens)
        return Chunk(step.choice, parts.text, step.logprobs, reason, parts.reasoning, tuple(parts.calls), tokens)


def choice_of(chunks: Sequence[Chunk]) -> Choice:
    """Returns what one choice's chunks add up to. It counts as cancelled unless the last has a finish reason."""
    finish_reason = chunks[-1].finish_reason if chunks else None
    return Choice(
        text="".join(chunk.text for chunk in chunks),
        finish_reason=finish_reason or CANCELLED.reason,
        tokens=tuple(token for chunk in chunks for token in chunk.tokens),
        logprobs=tuple(logprob for chunk in chunks for logprob in chunk.logprobs),
        reasoning="".join(chunk.reasoning for chunk in chunks),
        tool_calls=_tool_calls(chunks),
    )


def _tool_calls(chunks: Sequence[Chunk]) -> tuple[ToolCall, ...]:
    pieces = [piece for chunk in chunks for piece in chunk.tool_calls]
    calls = []
    for first in pieces:
        if first.id and first.name:
            arguments = "".join(piece.arguments for piece in pieces if piece.index == first.index)
            calls.append(ToolCall(first.id, first.name, arguments))
    return tuple(calls)


class OutputProcessor:
    """Collects the output of one request, with all its choices."""

    def __init__(self, choices: int, seed: int, schema: object, top_logprobs: int) -> None:
        self.choices = choices
        self.top_logprobs = top_logprobs
        self.outline = Outline()  # a reload may change it until the first step
        self.prompt_tokens = 0
        self.seed = seed
        self._schema = schema
        self._outputs = [_ChoiceOutput() for _ in range(choices)]
        self._unfinished = choices

    @property
    def is_finished(self) -> bool:
        return not self._unfinished

    def take(self, event: Step | Accepted | Outline) -> Chunk | None:
        """Takes note of an event, and returns the chunk that it makes, if any."""
        if isinstance(event, Step):
            if event.finish:
                self._unfinished -= 1
            return self.add(event)
        if isinstance(event, Accepted):
            self.prompt_tokens = event.prompt_tokens
            return Chunk(0, "")
        self.outline = event
        return None

    def add(self, step: Step) -> Chunk:
        """Takes the next step of a choice, and returns what it adds."""
        output = self._outputs[step.choice]
        if not output.chunks and self.outline.markers:
            output.parser = OutputParser(self.outline)
        return output.add(step)

    def reply(self) -> Reply:
        """Returns all that has come. A choice that has not finished counts as cancelled."""
        choices = tuple(output.whole() for output in self._outputs)
        first = self._outputs[0].finish  # the choices share the prompt, and the first has computed it
        usage = Usage(self.prompt_tokens, sum(len(choice.tokens) for choice in choices), first.cached_tokens)
        return Reply(choices, usage, self._timings(), self.seed, first.prompt_logprobs, self._schema)

    def _timings(self) -> Timings:
        finishes = [output.finish for output in self._outputs]
        prefill_s = finishes[0].prefill_s
        decode_s = max(finish.decode_s for finish in finishes)
        prefill_tokens = self.prompt_tokens - finishes[0].cached_tokens
        # A choice's first token comes with the prompt.
        decode_tokens = sum(max(0, len(output.tokens) - 1) for output in self._outputs)
        return Timings(
            prefill_s=prefill_s,
            decode_s=decode_s,
            prefill_tokens_per_s=prefill_tokens / prefill_s if prefill_s else 0.0,
            decode_tokens_per_s=decode_tokens / decode_s if decode_s else 0.0,
            draft_tokens=sum(finish.draft_tokens for finish in finishes),
            draft_tokens_accepted=sum(finish.draft_tokens_accepted for finish in finishes),
        )
