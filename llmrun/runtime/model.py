"""A model, loaded or not."""

import math
import threading
import weakref
from collections.abc import Iterable
from dataclasses import asdict, replace
from typing import Any, Self

from llmrun.chat.messages import Conversation
from llmrun.chat.prompt_builder import ChatRequest, PreparedPrompt, build_chat_prompt, build_completion_prompt
from llmrun.config import checks
from llmrun.config.load_options import lora_files
from llmrun.engine.protocol import WRITES_NO_TEXT, Detokenize, Tokenize
from llmrun.errors import ArgumentError
from llmrun.outputs import Reply, Results
from llmrun.runtime.info import Info, info_of
from llmrun.runtime.inputs import CHAT_OPTIONS, FORM_OPTIONS, chat_request_of, embed, form_of, generate, ids
from llmrun.runtime.lifecycle.controls import Controls, ask
from llmrun.runtime.lifecycle.rebalance import Homecoming
from llmrun.runtime.lifecycle.request_state import Totals
from llmrun.runtime.model_spec import ModelSpec, model_spec_of
from llmrun.runtime.stream import Stream
from llmrun.runtime.supervisor import Supervisor
from llmrun.store.library import Library, PathName
from llmrun.system.interruptible import result_of
from llmrun.types.plans import DeviceMemory, Plan

PAUSE_MODES = ("in_place", "retract", "abort")


class Model:
    """Made by `llmrun.load` or a Pool. Safe from several threads, whose requests then share each step.

    `stream` and `stream_completion` never block, so coroutines use those. Settings are the fields of `Sampling`.
    """

    def __init__(self, supervisor: Supervisor, library: Library, aliases: tuple[str, ...] = ()) -> None:
        self.name, self.aliases = supervisor.name, aliases
        self._supervisor, self._library, self._controls = supervisor, library, Controls(supervisor)
        self._close = weakref.finalize(self, supervisor.close)
        self.keep_alive(supervisor.model_spec.options.idle_unload)
        threading.Thread(target=Homecoming(supervisor).watch, name="llmrun_homecoming", daemon=True).start()

    @property
    def context(self) -> int:
        """The most tokens that one request's prompt and reply can have together."""
        return (self._supervisor.last_ready or result_of(self._supervisor.load())).max_length

    def info(self) -> Info:
        """It loads nothing."""
        ready = self._supervisor.last_ready
        return info_of(self._supervisor.model_spec, ready.max_length if ready else None)

    def chat(self, messages: Conversation, *, system: str | None = None, **options: Any) -> Reply:
        """Answers one user message, or a list of messages with `role` and `content`.

        Besides the settings, it takes `tools`, `tool_choice`, `parallel_tool_calls`, `reasoning`,
        `continue_final_message`, and one of `schema`, `regex` and `grammar`.
        """
        return self.stream(messages, system=system, **options).reply()

    def stream(self, messages: Conversation, *, system: str | None = None, **options: Any) -> Stream:
        """`chat`, as it is written."""
        asked = chat_request_of(messages, system, options)
        return generate(self._supervisor, self, lambda model_spec: _chat_turn(model_spec, asked), options, CHAT_OPTIONS)

    def complete(self, prompt: str | Iterable[int], **options: Any) -> Reply:
        """Continues a text, or exactly these tokens, without the chat template. It takes `schema` and its like too."""
        return self.stream_completion(prompt, **options).reply()

    def stream_completion(self, prompt: str | Iterable[int], **options: Any) -> Stream:
        """`complete`, as it is written."""
        checked = checks.text("prompt", prompt) if isinstance(prompt, str) else ids("prompt", prompt)
        turn = build_completion_prompt(checked, form_of(options))
        return generate(self._supervisor, self, lambda _: turn, options, FORM_OPTIONS)

    def embed(
        self, texts: str | Iterable[str | Iterable[int]], *, normalize: bool = True, truncate: bool = False
    ) -> Results:
        """A list with a vector for each text or list of token ids, pooled as the model says."""
        return embed(self._supervisor, texts, None, truncate, normalize)

    def rerank(self, query: str, texts: str | Iterable[str], *, truncate: bool = False) -> Results:
        """A list with a score for each text, in their order. A higher one is a better match."""
        return embed(self._supervisor, texts, checks.text("query", query), truncate, False)

    def tokenize(self, text: str, *, add_special: bool = False, parse_special: bool = True) -> list[int]:
        """`add_special` adds BOS and EOS where the model does. `parse_special` reads control tokens in the text."""
        flags = checks.flag("add_special", add_special), checks.flag("parse_special", parse_special)
        return list(ask(self._supervisor, Tokenize(checks.text("text", text), *flags))())

    def detokenize(self, tokens: Iterable[int]) -> str:
        return str(ask(self._supervisor, Detokenize(ids("tokens", tokens)))())

    def count_tokens(self, messages: Conversation, *, system: str | None = None, **options: Any) -> int:
        """The length of the prompt that `chat` would make. It takes `chat`'s options, but for the settings."""
        checks.known_names("option of count_tokens", options, CHAT_OPTIONS)
        prompt = str(_chat_turn(self._supervisor.model_spec, chat_request_of(messages, system, options)).prompt)
        return int(ask(self._supervisor, Tokenize(prompt, as_prompt=True))())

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

        def renew(old: ModelSpec) -> ModelSpec:
            options = old.options if adapters is None else replace(old.options, lora=adapters)
            if not preset and (ready := self._supervisor.last_ready):  # the same model keeps its context
                options = replace(options, context=ready.plan.context)
            model_spec = model_spec_of(
                preset.model if preset else old.reference, options, old.settings, None, old.loads.registry
            )
            return replace(model_spec, options=replace(options, context=old.options.context))

        self._controls.reload(renew, timeout_s, abort)

    def memory(self) -> dict[str, DeviceMemory]:
        """By device; empty while it is not loaded."""
        return self._controls.memory()

    def load(self) -> Plan:
        """Waits until it is loaded, as any request would."""
        return result_of(self._supervisor.load()).plan

    def unload(self, *, timeout: float | None = 0) -> None:
        """Frees all its memory until the next request."""
        self._controls.unload(_seconds(timeout))

    def keep_alive(self, seconds: float | None) -> None:
        """Sets `idle_unload` anew. None is for ever."""
        self._controls.set_idle_timers(self._supervisor.model_spec.options.idle_empty, _seconds(seconds, "seconds"))

    def status(self) -> dict[str, Any]:
        """This model's entry in the server's /status."""
        supervisor = self._supervisor
        ready, error, state = supervisor.last_ready, supervisor.error, supervisor.state
        used = ready.plan.recipe.workers if ready and state == "ready" else ()
        return unloaded_status(self.name) | {
            "state": state,
            "error": str(error) if error and state != "ready" else None,
            "recoveries": supervisor.recoveries,
            "workers": supervisor.model_spec.loads.registry.status(used),
            "progress": supervisor.progress,
            "pid": supervisor.pid,
            "requests": len(supervisor.requests),
            "paused": bool(supervisor.pause),
            "emptied": supervisor.is_emptied,
            **asdict(supervisor.totals),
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


def unloaded_status(name: str) -> dict[str, Any]:
    nothing = {"error": None, "pid": None, "requests": 0, "paused": False, "emptied": False, "plan": None}
    counts = {"recoveries": 0, **asdict(Totals())}
    return {"name": name, "state": "unloaded", **counts, **nothing, "workers": [], "progress": {}}


def _chat_turn(model_spec: ModelSpec, asked: ChatRequest) -> PreparedPrompt:
    if model_spec.loads.header.pooling:
        raise ArgumentError(WRITES_NO_TEXT)
    return build_chat_prompt(model_spec.analysis, asked)


def _seconds(timeout: object, name: str = "timeout") -> float:
    return math.inf if timeout is None else checks.number(name, timeout, 0, math.inf)
