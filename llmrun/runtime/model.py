"""A loaded model."""

import copy
import queue
import secrets
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, Self

from llmrun import checks
from llmrun.chat.messages import Conversation, normalise
from llmrun.chat.template import ChatTemplate
from llmrun.engine.protocol import Answer, Command, Detokenize, Event, Failed, Generate, Tokenize
from llmrun.reply import Reply
from llmrun.runtime.stream import Stream
from llmrun.runtime.supervisor import Sink, Supervisor
from llmrun.sampling import Sampling


class Model:
    """Made by `llmrun.load`. Safe from several threads, whose requests then share each step.

    `stream` and `stream_completion` never block, so coroutines use those. Settings are the fields of `Sampling`.
    """

    def __init__(self, name: str, supervisor: Supervisor, template: ChatTemplate, defaults: Sampling) -> None:
        self.name = name
        self._supervisor, self._template, self._defaults = supervisor, template, defaults
        self._close = weakref.finalize(self, supervisor.close)

    @property
    def context(self) -> int:
        """The most tokens that one request's prompt and reply can have together."""
        return (self._supervisor.last_ready or self._supervisor.wait_ready()).max_length

    def chat(self, messages: Conversation, *, system: str | None = None, **settings: Any) -> Reply:
        """Answers one user message, or a list of messages with `role` and `content`."""
        return self.stream(messages, system=system, **settings).reply()

    def stream(self, messages: Conversation, *, system: str | None = None, **settings: Any) -> Stream:
        """`chat`, as it is written."""
        return self._generate(self._template.render(normalise(messages, system)), settings)

    def complete(self, prompt: str | Iterable[int], **settings: Any) -> Reply:
        """Continues a text, or exactly these tokens, without the chat template."""
        return self.stream_completion(prompt, **settings).reply()

    def stream_completion(self, prompt: str | Iterable[int], **settings: Any) -> Stream:
        """`complete`, as it is written."""
        return self._generate(
            checks.text("prompt", prompt) if isinstance(prompt, str) else _ids("prompt", prompt), settings
        )

    def tokenize(self, text: str, *, add_special: bool = False, parse_special: bool = True) -> list[int]:
        """`add_special` adds BOS and EOS where the model does. `parse_special` reads control tokens in the text."""
        flags = checks.flag("add_special", add_special), checks.flag("parse_special", parse_special)
        return list(self._ask(Tokenize(checks.text("text", text), *flags)))

    def detokenize(self, tokens: Iterable[int]) -> str:
        return str(self._ask(Detokenize(_ids("tokens", tokens))))

    def count_tokens(self, messages: Conversation, *, system: str | None = None) -> int:
        """The length of the prompt that `chat` would make."""
        return len(self._ask(Tokenize(self._template.render(normalise(messages, system)), as_prompt=True)))

    def status(self) -> dict[str, Any]:
        """This model's entry in the server's /status."""
        supervisor = self._supervisor
        ready, error = supervisor.last_ready, supervisor.error
        return {
            "name": self.name,
            "state": supervisor.state,
            "error": str(error) if error and supervisor.state == "stopped" else None,
            "pid": supervisor.pid,
            "requests": supervisor.open_requests,
            "plan": ready.plan.to_dict() if ready else None,
        }

    def close(self) -> None:
        """Ends the engine, which frees its memory here and on workers. Open requests fail."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<llmrun.Model {self.name!r}, {self._supervisor.state}>"

    def _generate(self, prompt: str | tuple[int, ...], settings: Mapping[str, object]) -> Stream:
        sampling = self._defaults.updated(settings)
        if sampling.top_logprobs:
            sampling = replace(sampling, logprobs=True)
        seed = secrets.randbits(31) if sampling.seed in (None, -1) else sampling.seed  # -1 is llama.cpp's "any"
        assert seed is not None
        return Stream(Generate(prompt, sampling, seed), self._submit)

    def _submit(self, command: Command, sink: Sink) -> Callable[[], None]:
        return self._supervisor.submit(command, sink)

    def _ask(self, command: Command) -> Any:
        events: queue.SimpleQueue[Event] = queue.SimpleQueue()

        def deliver(event: Event) -> bool:
            events.put(event)
            return True

        self._submit(command, deliver)
        event = events.get()
        if isinstance(event, Failed):
            raise copy.copy(event.error)
        assert isinstance(event, Answer)
        return event.value


def _ids(name: str, tokens: object) -> tuple[int, ...]:
    return tuple(checks.integer(f"A token id in {name}", token, 0) for token in checks.items(name, tokens))
