"""A model, loaded or not."""

import math
import secrets
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, Self

from llmrun import checks
from llmrun.chat.messages import Conversation, normalise
from llmrun.engine.protocol import Detokenize, Generate, Tokenize
from llmrun.errors import ArgumentError
from llmrun.options import lora_files
from llmrun.plans import DeviceMemory, Plan
from llmrun.reply import Reply
from llmrun.runtime.controls import Controls, ask
from llmrun.runtime.edition import Edition, edition_of
from llmrun.runtime.homecoming import Homecoming
from llmrun.runtime.stream import Stream
from llmrun.runtime.supervisor import Supervisor
from llmrun.store.library import Library, PathName

PAUSE_MODES = ("in_place", "retract", "abort")


class Model:
    """Made by `llmrun.load` or a Pool. Safe from several threads, whose requests then share each step.

    `stream` and `stream_completion` never block, so coroutines use those. Settings are the fields of `Sampling`.
    """

    def __init__(self, supervisor: Supervisor, library: Library, aliases: tuple[str, ...] = ()) -> None:
        self.name, self.aliases = supervisor.name, aliases
        self._supervisor, self._library, self._controls = supervisor, library, Controls(supervisor)
        self._close = weakref.finalize(self, supervisor.close)
        timers = supervisor.edition.options.idle_empty, supervisor.edition.options.idle_unload
        if timers != (None, None):
            threading.Thread(target=self._controls.watch_idleness, args=timers, name="llmrun_idle", daemon=True).start()
        threading.Thread(target=Homecoming(supervisor).watch, name="llmrun_homecoming", daemon=True).start()

    @property
    def context(self) -> int:
        """The most tokens that one request's prompt and reply can have together."""
        return (self._supervisor.last_ready or self._supervisor.load().result()).max_length

    def chat(self, messages: Conversation, *, system: str | None = None, **settings: Any) -> Reply:
        """Answers one user message, or a list of messages with `role` and `content`."""
        return self.stream(messages, system=system, **settings).reply()

    def stream(self, messages: Conversation, *, system: str | None = None, **settings: Any) -> Stream:
        """`chat`, as it is written."""
        conversation = normalise(messages, system)
        return self._generate(lambda edition: edition.template.render(conversation), settings)

    def complete(self, prompt: str | Iterable[int], **settings: Any) -> Reply:
        """Continues a text, or exactly these tokens, without the chat template."""
        return self.stream_completion(prompt, **settings).reply()

    def stream_completion(self, prompt: str | Iterable[int], **settings: Any) -> Stream:
        """`complete`, as it is written."""
        checked = checks.text("prompt", prompt) if isinstance(prompt, str) else _ids("prompt", prompt)
        return self._generate(lambda _: checked, settings)

    def tokenize(self, text: str, *, add_special: bool = False, parse_special: bool = True) -> list[int]:
        """`add_special` adds BOS and EOS where the model does. `parse_special` reads control tokens in the text."""
        flags = checks.flag("add_special", add_special), checks.flag("parse_special", parse_special)
        return list(ask(self._supervisor, Tokenize(checks.text("text", text), *flags))())

    def detokenize(self, tokens: Iterable[int]) -> str:
        return str(ask(self._supervisor, Detokenize(_ids("tokens", tokens)))())

    def count_tokens(self, messages: Conversation, *, system: str | None = None) -> int:
        """The length of the prompt that `chat` would make."""
        prompt = self._supervisor.edition.template.render(normalise(messages, system))
        return len(ask(self._supervisor, Tokenize(prompt, as_prompt=True))())

    def flush_cache(self, *, timeout: float | None = 0) -> None:
        """Forgets every cached prefix, and keeps the memory.

        It waits up to `timeout` seconds for running requests, or without limit for None, and then raises BusyError.
        New requests wait meanwhile. The same goes for the other controls that have a timeout.
        """
        self._controls.flush_cache(_seconds(timeout))

    def empty_device_cache(self, *, timeout: float | None = 0) -> int:
        """Frees the KV pool and the compute buffers until the next request, and returns their bytes."""
        return self._controls.empty_device_cache(_seconds(timeout))

    def pause(self, mode: str = "in_place", *, empty_device_cache: bool = False) -> int:
        """Holds generation after the present step, and returns the bytes freed.

        With "retract", the cache may then be flushed. With "abort", open requests end as "cancelled".
        """
        empty = checks.flag("empty_device_cache", empty_device_cache)
        self._controls.pause(checks.one_of("mode", mode, PAUSE_MODES))
        return self.empty_device_cache() if empty else 0

    def resume(self) -> None:
        self._controls.resume()

    def reload(
        self,
        model: PathName | None = None,
        *,
        lora: PathName | Iterable[PathName] | None = None,
        timeout: float | None = None,
        abort: bool = False,
    ) -> None:
        """Reads the weights again, or another model's, under the same name. `lora=[]` drops the adapters.

        Running requests first finish on the old weights, unless they are paused or `abort` ends them. If the new
        ones can't be loaded, it raises and the old ones go on serving.
        """
        timeout_s, abort = _seconds(timeout), checks.flag("abort", abort)
        adapters = None if lora is None else lora_files(lora)
        preset = None if model is None else self._library.resolve(model)
        if preset and (preset.load or preset.sampling):
            raise ArgumentError(f"A reload keeps the options, and {preset.name} has its own. Give {preset.model}.")

        def renew(old: Edition) -> Edition:
            options = old.options if adapters is None else replace(old.options, lora=adapters)
            if not preset and (ready := self._supervisor.last_ready):  # the same model keeps its context
                options = replace(options, context=ready.plan.context)
            edition = edition_of(
                preset.model if preset else old.reference, options, old.settings, None, old.loads.roster
            )
            return replace(edition, options=replace(options, context=old.options.context))

        self._controls.reload(renew, timeout_s, abort)

    def memory(self) -> dict[str, DeviceMemory]:
        """By device; empty while it is not loaded."""
        return self._controls.memory()

    def load(self) -> Plan:
        """Waits until it is loaded, as any request would."""
        return self._supervisor.load().result().plan

    def unload(self, *, timeout: float | None = 0) -> None:
        """Frees all its memory until the next request."""
        self._controls.unload(_seconds(timeout))

    def status(self) -> dict[str, Any]:
        """This model's entry in the server's /status."""
        supervisor = self._supervisor
        ready, error, state = supervisor.last_ready, supervisor.error, supervisor.state
        used = ready.plan.recipe.workers if ready and state == "ready" else ()
        return unloaded_status(self.name) | {
            "state": state,
            "error": str(error) if error and state != "ready" else None,
            "recoveries": supervisor.recoveries,
            "workers": supervisor.edition.loads.roster.last.status(used),
            "progress": supervisor.progress,
            "pid": supervisor.pid,
            "requests": len(supervisor.requests),
            "paused": bool(supervisor.pause),
            "emptied": supervisor.is_emptied,
            "draft_tokens": supervisor.draft_tokens,
            "draft_tokens_accepted": supervisor.draft_tokens_accepted,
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

    def _generate(self, write: Callable[[Edition], str | tuple[int, ...]], settings: Mapping[str, object]) -> Stream:
        asked = self._supervisor.edition.defaults.updated(settings)
        seed = secrets.randbits(31) if asked.seed is None or asked.seed == -1 else asked.seed  # llama.cpp's "any"
        given = {name: getattr(asked, name) for name, value in settings.items() if value is not None}
        if asked.top_logprobs:
            given["logprobs"] = True

        def order(edition: Edition) -> Generate:
            return Generate(write(edition), replace(edition.defaults, **given), seed)

        return Stream(asked.n, seed, lambda sink: self._supervisor.submit(order, sink))


def unloaded_status(name: str) -> dict[str, Any]:
    nothing = {"error": None, "pid": None, "requests": 0, "paused": False, "emptied": False, "plan": None}
    counts = {"recoveries": 0, "draft_tokens": 0, "draft_tokens_accepted": 0}
    return {"name": name, "state": "unloaded", **counts, **nothing, "workers": [], "progress": {}}


def _seconds(timeout: object) -> float:
    return math.inf if timeout is None else checks.number("timeout", timeout, 0, math.inf)


def _ids(name: str, tokens: object) -> tuple[int, ...]:
    return tuple(checks.integer(f"A token id in {name}", token, 0) for token in checks.items(name, tokens))
