"""Collects what the log and the metrics say of one request. It never holds a prompt, a reply or a key."""

import re
import time
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from urllib.parse import quote

from llmrun import Model, Pool, Reply
from llmrun.config.checks import brief
from llmrun.outputs import Results
from llmrun.system.terminal import printable

_MAX_PATH_LENGTH = 120
_MAX_REASON_LENGTH = 300
# An error may quote what the client sent: in quotes or brackets, as a long number, after a template's or a grammar's
# name, or on further lines.
_QUOTATION = re.compile(r"""(?<![\w\]])(b?['"]|[\[{<]|\d{8})|(?i:template|grammar|regex|schema)[^:\n]*(:)|\n""")


@dataclass(eq=False)
class RequestRecord:
    """Is written by the request's handler, on its thread or the event loop's, and read when the response has ended."""

    client: str
    method: str
    path: str
    started_at: float = field(default_factory=time.monotonic)
    status: int = 500  # until the response starts
    model: str = ""  # one that the pool has
    unknown_model: str = ""  # a name that the client gave for none
    runs_model: bool = False
    has_client_left: bool = False  # before its reply's end
    first_token_s: float | None = None  # after the request's start
    replies: Sequence[Reply] = ()
    embedded_tokens: int = 0
    reason: str = ""  # of a refusal, or of a failure in mid-stream

    def note_reason(self, message: str) -> None:
        """Keeps an error's message up to its first quotation."""
        if self.has_client_left:  # an error that follows from that is sent to nobody
            return
        message = message[:_MAX_REASON_LENGTH]
        if match := _QUOTATION.search(message):
            message = f"{message[: match.start(match.lastindex or 0)].rstrip()} ..."
        self.reason = printable(message).replace('"', "'")

    def line(self, seconds: float) -> str:
        """Returns the log's line, whose figures are `NAME=VALUE`."""
        path = quote(self.path[:_MAX_PATH_LENGTH], safe="/:", errors="replace")
        words = [quote(self.client, safe=":"), self.method, path, str(self.status), f"{seconds:.3f}s"]
        if name := self.model or self.unknown_model:
            words.append(f"model={name if re.fullmatch(r'[!-~]{1,120}', name) else brief(name)}")
        if self.embedded_tokens:
            words.append(f"prompt={self.embedded_tokens}")
        if self.replies:
            words += _figures(self.replies)
        if self.first_token_s is not None:
            words.append(f"first_token={self.first_token_s:.3f}s")
        if self.reason:
            words.append(f'reason="{self.reason}"')
        return " ".join(words)


current: ContextVar[RequestRecord] = ContextVar("request_record")  # a handler's thread gets a copy of the context


def requested_model(pool: Pool, name: str | None) -> Model:
    """Returns the model that a request names, and notes it. An empty name is the same as none."""
    record = current.get()
    record.unknown_model = name or ""
    model = pool.get(name or None)
    record.model = model.name
    return model


def noted(results: Results) -> Results:
    """Notes the tokens that were read for vectors or scores, and returns those."""
    record = current.get()
    record.runs_model = True
    record.embedded_tokens += results.prompt_tokens
    return results


def _figures(replies: Sequence[Reply]) -> list[str]:
    """Returns the counts over all replies, and the speeds of the first."""
    timings = replies[0].timings
    finish_reasons = dict.fromkeys(choice.finish_reason for reply in replies for choice in reply.choices)
    return [
        f"prompt={sum(each.usage.prompt_tokens for each in replies)}",
        f"cached={sum(each.usage.cached_tokens for each in replies)}",
        f"completion={sum(each.usage.completion_tokens for each in replies)}",
        f"drafted={sum(each.timings.draft_tokens for each in replies)}",
        f"accepted={sum(each.timings.draft_tokens_accepted for each in replies)}",
        f"prefill={timings.prefill_tokens_per_s:.1f}tok/s",
        f"decode={timings.decode_tokens_per_s:.1f}tok/s",
        f"finish={','.join(finish_reasons)}",
    ]
