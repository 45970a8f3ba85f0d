"""Defines `Model`, the user's handle on one model, whether or not it is loaded."""

import math
import time
import weakref
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Self

from llmrun.chat.chat_request import CHAT_OPTIONS, chat_request_of
from llmrun.chat.images.parts import ImageSource
from llmrun.chat.messages import Conversation
from llmrun.config import checks
from llmrun.config.load_options import lora_files
from llmrun.engine.protocol import CountImagePrompt, Detokenize, Infill, Ready, SlotReport, Tokenize
from llmrun.errors import ArgumentError
from llmrun.outputs import Reply, Results
from llmrun.runtime import inputs
from llmrun.runtime.info import Info, info_of
from llmrun.runtime.lifecycle import messages as lifecycle
from llmrun.runtime.loading.loader import check_loadable
from llmrun.runtime.model_spec import ModelSpec, model_spec_of
from llmrun.runtime.status import status_of
from llmrun.runtime.stream import Stream
from llmrun.runtime.supervisor import Supervisor
from llmrun.store.library import Library, PathName
from llmrun.store.prefix_files import forget_prefixes
from llmrun.system.ram import free_ram_bytes
from llmrun.types.devices import CPU
from llmrun.types.images import ImagePrompt
from llmrun.types.plans import DeviceMemory, Plan

PAUSE_MODES = ("in_place", "retract", "abort")


class Model:
    """Made by `llmrun.load` or a Pool. Safe from several threads, whose requests then share each step.

    `stream` and `stream_completion` never wait for the engine, so coroutines use those. Settings are the fields of
    `Sampling`.
    """

    def __init__(self, supervisor: Supervisor, library: Library, aliases: tuple[str, ...] = ()) -> None:
        self.name = supervisor.name
        self.aliases = aliases
        self._supervisor = supervisor
        self._library = library
        self._close = weakref.finalize(self, supervisor.close)

    @property
    def context(self) -> int:
        """The most tokens that one request's prompt and reply can have together."""
        return (self._supervisor.state.ready or self._wait_until_loaded()).max_length

    def info(self) -> Info:
        """Describes the model, and loads nothing."""
        state = self._supervisor.state
        return info_of(state.spec, state.ready)

    def chat(
        self,
        messages: Conversation,
        *,
        system: str | None = None,
        images: Iterable[ImageSource] | None = None,
        **options: Any,
    ) -> Reply:
        """Answers one user message, or a list of messages with `role` and `content`.

        `images` are paths, files' bytes or Pillow images, which go before the text of the user's last message.
        Besides the settings, it takes `tools`, `tool_choice`, `parallel_tool_calls`, `reasoning`, `reasoning_budget`,
        `chat_template_kwargs`, `add_generation_prompt`, `continue_final_message`, and one of `schema`, `regex` and
        `grammar`.
        """
        return self.stream(messages, system=system, images=images, **options).reply()

    def stream(
        self,
        messages: Conversation,
        *,
        system: str | None = None,
        images: Iterable[ImageSource] | None = None,
        **options: Any,
    ) -> Stream:
        """Starts what `chat` does, and returns a Stream of the reply as it is written."""
        request = chat_request_of(messages, system, options, images)
        return inputs.generate(self._supervisor, self, lambda spec: spec.chat_prompt(request), options, CHAT_OPTIONS)

    def complete(self, prompt: str | Iterable[int], *, suffix: str | None = None, **options: Any) -> Reply:
        """Continues a text, or exactly these tokens, without the chat template. It takes `schema` and its like too.

        With a `suffix`, even an empty one, it writes what belongs between the two texts, using the model's FIM tokens.
        """
        return self.stream_completion(prompt, suffix=suffix, **options).reply()

    def stream_completion(self, prompt: str | Iterable[int], *, suffix: str | None = None, **options: Any) -> Stream:
        """Starts what `complete` does, and returns a Stream of the reply as it is written."""
        checked = checks.text("prompt", prompt) if isinstance(prompt, str) else inputs.token_ids("prompt", prompt)
        infill = None if suffix is None else Infill(checks.text("suffix", suffix))
        if infill and not isinstance(checked, str):
            raise ArgumentError("A prompt of token ids can't have a suffix. Give the prompt as text.")
        return inputs.complete(self._supervisor, self, checked, infill, options)

    def embed(
        self, texts: str | Iterable[str | Iterable[int]], *, normalize: bool = True, truncate: bool = False
    ) -> Results:
        """Returns a list with a vector for each text or list of token ids, pooled as the model says."""
        return inputs.embed(self._supervisor, texts, None, truncate, normalize)

    def rerank(self, query: str, texts: str | Iterable[str], *, truncate: bool = False) -> Results:
        """Returns a list with a score for each text, in their order. A higher one is a better match."""
        return inputs.embed(self._supervisor, texts, checks.text("query", query), truncate, False)

    def tokenize(self, text: str, *, add_special: bool = False, parse_special: bool = True) -> list[int]:
        """Returns a text's token ids.

        `add_special` adds BOS and EOS where the model does. `parse_special` reads control tokens in the text.
        """
        add_special = checks.flag("add_special", add_special)
        parse_special = checks.flag("parse_special", parse_special)
        return list(inputs.ask(self._supervisor, Tokenize(checks.text("text", text), add_special, parse_special)))

    def detokenize(self, tokens: Iterable[int]) -> str:
        """Returns the text of these token ids."""
        return str(inputs.ask(self._supervisor, Detokenize(inputs.token_ids("tokens", tokens))))

    def count_tokens(
        self,
        messages: Conversation,
        *,
        system: str | None = None,
        images: Iterable[ImageSource] | None = None,
        **options: Any,
    ) -> int:
        """Returns the length of the prompt that `chat` would make. It takes `chat`'s options, but for the settings."""
        checks.known_names("option of count_tokens", options, CHAT_OPTIONS)
        request = chat_request_of(messages, system, options, images)

        def render(spec: ModelSpec) -> lifecycle.Rendering:
            prompt = spec.chat_prompt(request).prompt
            if isinstance(prompt, ImagePrompt):
                return lifecycle.Rendering(CountImagePrompt(prompt))
            return lifecycle.Rendering(Tokenize(str(prompt), as_prompt=True))

        return int(self._supervisor.call(self._supervisor.rendered(render)))

    def flush_cache(self, *, timeout: float | None = 0) -> None:
        """Forgets every cached prefix, those on disk too, and keeps the memory.

        It waits up to `timeout` seconds for open requests, or without limit for None, and then raises BusyError.
        New requests wait meanwhile. The same goes for the other controls that have a timeout.
        """
        self._supervisor.call(lifecycle.Flush(_seconds(timeout)))
        forget_prefixes(self._supervisor.state.spec.header.path)  # no engine may be running

    def empty_device_cache(self, *, timeout: float | None = 0) -> int:
        """Frees the KV pool and the compute buffers until the next request, and returns their bytes."""
        return int(self._supervisor.call(lifecycle.Empty(_seconds(timeout))) or 0)

    def pause(self, mode: str = "in_place", *, empty_device_cache: bool = False) -> int:
        """Holds generation after the present step, and returns the bytes freed.

        With "retract", the cache may then be flushed. With "abort", open requests end as "cancelled".
        """
        empties = checks.flag("empty_device_cache", empty_device_cache)
        self._supervisor.call(lifecycle.PauseGeneration(checks.one_of("mode", mode, PAUSE_MODES)))
        return self.empty_device_cache() if empties else 0

    def resume(self) -> None:
        """Ends a pause. If the cache's memory can't be had back, it raises and the requests stay paused."""
        self._supervisor.call(lifecycle.ResumeGeneration())

    def reload(
        self,
        model: PathName | None = None,
        *,
        lora: PathName | Iterable[PathName] | None = None,
        timeout: float | None = None,
        abort: bool = False,
    ) -> None:
        """Reads the weights again, or another model's, under the same name. `lora=[]` drops the adapters.

        Open requests first finish on the old weights, unless they are paused or `abort` ends them. If the new
        ones can't be loaded, it raises and the old ones go on serving.
        """
        timeout_s = _seconds(timeout)
        abort = checks.flag("abort", abort)
        adapters = None if lora is None else lora_files(lora)
        preset = None if model is None else self._library.resolve(model)
        if preset and (preset.load or preset.sampling):
            raise ArgumentError(f"A reload keeps the options, and {preset.name} has its own. Give {preset.model}.")
        while True:  # again only if another reload has come first, since this one must build on its result
            state = self._supervisor.state
            base = state.spec
            options = base.options if adapters is None else replace(base.options, lora=adapters)
            candidate = model_spec_of(preset.model if preset else base.reference, options, base.settings)
            if not preset and state.ready:
                candidate = candidate.sized_like(state.ready.plan)
            check_loadable(candidate)
            asked_at = time.monotonic()
            if self._supervisor.call(lifecycle.Reload(timeout_s, base, candidate, abort)):
                return
            timeout_s = max(0, timeout_s - (time.monotonic() - asked_at))

    def memory(self) -> dict[str, DeviceMemory]:
        """Returns the memory in use and available, by device. It is empty while the model is not loaded."""
        devices: dict[str, DeviceMemory] = self._supervisor.call(lifecycle.GetMemory()) or {}
        if host := devices.get(CPU):
            devices[CPU] = replace(host, available_bytes=min(host.available_bytes, free_ram_bytes()))
        return devices

    def load(self) -> Plan:
        """Waits until the model is loaded, as any request would, and returns its plan."""
        return self._wait_until_loaded().plan

    def unload(self, *, timeout: float | None = 0) -> None:
        """Frees all the model's memory until the next request."""
        self._supervisor.call(lifecycle.Unload(_seconds(timeout)))

    def keep_alive(self, seconds: float | None) -> None:
        """Sets `idle_unload` anew. None is for ever."""
        self._supervisor.post(lifecycle.SetIdleUnload(_seconds(seconds, "seconds")))

    def status(self) -> dict[str, Any]:
        """Returns this model's entry in the server's /status."""
        return status_of(self._supervisor.synced_state(), self._supervisor.registry)

    def close(self) -> None:
        """Ends the engine, which frees its memory here and on workers. Open requests fail."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<llmrun.Model {self.name!r}, {self._supervisor.synced_state().phase}>"

    def _wait_until_loaded(self) -> Ready:
        ready: Ready = self._supervisor.call(lifecycle.LoadModel())
        return ready


# The functions from here to `busy_slots` are for the server, and are not part of the public API.


def unload_when_idle(model: Model) -> None:
    """Has a model unload once, as soon as it has no request. It returns at once."""
    model._supervisor.post(lifecycle.UnloadWhenIdle())


def seconds_until_unload(model: Model) -> float:
    """Returns how long the model stays loaded if no further request comes, which may be infinite."""
    state = model._supervisor.synced_state()
    idle_s = 0 if state.request_count else time.monotonic() - state.last_used
    return max(0, state.idle_unload_s - idle_s)


def stream_infill(
    model: Model,
    prefix: str,
    suffix: str,
    *,
    line: str = "",
    files: Iterable[tuple[str, str]] = (),
    indent: int = 0,
    seconds: float | None = None,
    ends_when_unsure: bool = False,
    **options: Any,
) -> Stream:
    """Starts a completion with a suffix as an editor asks for one, cut to fit the context. See `Infill`."""
    infill = Infill(
        checks.text("The suffix", suffix),
        checks.text("The line", line),
        tuple((checks.text("A file's name", name), checks.text("A file's text", text)) for name, text in files),
        truncates=True,
        indent=checks.integer("The indentation", indent, 0),
        seconds=_seconds(seconds, "The time limit"),
        ends_when_unsure=ends_when_unsure,
    )
    return inputs.complete(model._supervisor, model, checks.text("The prefix", prefix), infill, options)


def token_pieces(model: Model, tokens: Iterable[int]) -> list[bytes]:
    """Returns each token's bytes, which need not be whole characters."""
    return list(inputs.ask(model._supervisor, Detokenize(inputs.token_ids("tokens", tokens), as_pieces=True)))


def render_chat(model: Model, messages: Conversation, *, system: str | None = None, **options: Any) -> str:
    """Returns the prompt that `chat` would make, and loads nothing. It takes the options of `count_tokens`."""
    checks.known_names("option of a chat's prompt", options, CHAT_OPTIONS)
    prompt = model._supervisor.state.spec.chat_prompt(chat_request_of(messages, system, options)).prompt
    return prompt.text if isinstance(prompt, ImagePrompt) else str(prompt)


def busy_slots(model: Model) -> list[SlotReport]:
    """Describes the choices that are running, oldest first. It waits for the present step, and loads nothing."""
    return list(model._supervisor.call(lifecycle.GetSlots()) or ())


def _seconds(timeout: object, name: str = "timeout") -> float:
    return math.inf if timeout is None else checks.number(name, timeout, 0, math.inf)
