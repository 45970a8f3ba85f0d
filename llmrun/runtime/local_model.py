"""Implements `Model` for a model whose engine is a child of this process."""

import time
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from llmrun.chat.chat_request import CHAT_OPTIONS, FORMAT_OPTIONS, chat_request_of, format_of
from llmrun.chat.messages import Conversation
from llmrun.chat.prompt_builder import build_completion_prompt
from llmrun.config import checks
from llmrun.config.load_options import lora_files
from llmrun.engine.protocol import CountImagePrompt, Detokenize, Embed, Infill, Ready, SlotReport, Tokenize
from llmrun.errors import AbsentWorkerError, ArgumentError
from llmrun.outputs import Results
from llmrun.runtime import inputs
from llmrun.runtime.info import Info, info_of, spec_of
from llmrun.runtime.lifecycle import messages as lifecycle
from llmrun.runtime.lifecycle.failover import awaited
from llmrun.runtime.loading.loader import check_loadable
from llmrun.runtime.model import PAUSE_MODES, Model
from llmrun.runtime.model_spec import ModelSpec, RequestDefaults, model_spec_of
from llmrun.runtime.status import status_of
from llmrun.runtime.stream import Stream
from llmrun.runtime.supervisor import Supervisor
from llmrun.store.library import Library, PathName
from llmrun.store.prefix_files import forget_prefixes
from llmrun.system.ram import free_ram_bytes
from llmrun.types.devices import CPU
from llmrun.types.images import ImagePrompt
from llmrun.types.plans import DeviceMemory, Plan


class SharedSupervisor:
    """Closes a supervisor when the last of the Models that share it is closed or dropped."""

    def __init__(self, supervisor: Supervisor) -> None:
        self.supervisor = supervisor
        self.name = supervisor.name  # of the first of those Models
        self.open_models: weakref.WeakSet[LocalModel] = weakref.WeakSet()
        self.close = weakref.finalize(self, supervisor.close)


class LocalModel(Model):
    """Sends its calls to a supervisor. In a pool, presets that differ only in their `defaults` share one."""

    def __init__(
        self,
        shared: SharedSupervisor,
        library: Library,
        name: str | None = None,
        aliases: tuple[str, ...] = (),
        defaults: RequestDefaults | None = None,
    ) -> None:
        self.name = shared.supervisor.name if name is None else name
        self.aliases = aliases
        self._shared = shared
        self._supervisor = shared.supervisor
        self.library = library  # whose names `reload` takes
        self._with_defaults: Callable[[ModelSpec], ModelSpec] = defaults.applied_to if defaults else lambda spec: spec
        shared.open_models.add(self)

    @property
    def context(self) -> int:
        return (self._supervisor.state.ready or self._wait_until_loaded()).max_length

    def info(self) -> Info:
        state = self._supervisor.state
        return info_of(self._with_defaults(state.spec), state.ready)

    def flush_cache(self, *, timeout: float | None = 0) -> None:
        self._supervisor.call(lifecycle.Flush(inputs.seconds(timeout)))
        forget_prefixes(self._supervisor.state.spec.header.path)  # no engine may be running

    def empty_device_cache(self, *, timeout: float | None = 0) -> int:
        return int(self._supervisor.call(lifecycle.Empty(inputs.seconds(timeout))) or 0)

    def pause(self, mode: str = "in_place", *, empty_device_cache: bool = False) -> int:
        empties = checks.flag("empty_device_cache", empty_device_cache)
        self._supervisor.call(lifecycle.PauseGeneration(checks.one_of("mode", mode, PAUSE_MODES)))
        return self.empty_device_cache() if empties else 0

    def resume(self) -> None:
        self._supervisor.call(lifecycle.ResumeGeneration())

    def reload(
        self,
        model: PathName | None = None,
        *,
        lora: PathName | Iterable[PathName] | None = None,
        timeout: float | None = None,
        abort: bool = False,
    ) -> None:
        timeout_s = inputs.seconds(timeout)
        abort = checks.flag("abort", abort)
        adapters = None if lora is None else lora_files(lora)
        preset = None if model is None else self.library.resolve(model)
        if preset and preset.has_own_options:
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
        devices: dict[str, DeviceMemory] = self._supervisor.call(lifecycle.GetMemory()) or {}
        if host := devices.get(CPU):
            devices[CPU] = replace(host, available_bytes=min(host.available_bytes, free_ram_bytes()))
        return devices

    def load(self) -> Plan:
        return self._wait_until_loaded().plan

    def unload(self, *, timeout: float | None = 0) -> None:
        self._supervisor.call(lifecycle.Unload(inputs.seconds(timeout)))

    def keep_alive(self, seconds: float | None) -> None:
        self._supervisor.post(lifecycle.SetIdleUnload(inputs.seconds(seconds, "seconds")))

    def status(self) -> dict[str, Any]:
        return status_of(self.name, self._shared.name, self._supervisor.synced_state(), self._supervisor.registry)

    def close(self) -> None:
        self._shared.open_models.discard(self)
        if not self._shared.open_models:
            self._shared.close()

    def __repr__(self) -> str:
        return f"<llmrun.Model {self.name!r}, {self._supervisor.synced_state().phase}>"

    def _stream_chat(
        self, messages: Conversation, system: str | None, images: object, options: Mapping[str, Any]
    ) -> Stream:
        request = chat_request_of(messages, system, options, images)
        return inputs.generate(
            self._supervisor, self, self._with_defaults, lambda spec: spec.chat_prompt(request), options, CHAT_OPTIONS
        )

    def _stream_completion(
        self, prompt: str | tuple[int, ...], suffix: str | None, options: Mapping[str, Any]
    ) -> Stream:
        return self._complete(prompt, None if suffix is None else Infill(suffix), options)

    def _complete(self, prompt: str | tuple[int, ...], infill: Infill | None, options: Mapping[str, Any]) -> Stream:
        prepared = build_completion_prompt(prompt, format_of(options))
        return inputs.generate(
            self._supervisor, self, self._with_defaults, lambda _: prepared, options, FORMAT_OPTIONS, infill
        )

    def _count_tokens(
        self, messages: Conversation, system: str | None, images: object, options: Mapping[str, Any]
    ) -> int:
        request = chat_request_of(messages, system, options, images)
        with_defaults = self._with_defaults

        def render(spec: ModelSpec) -> lifecycle.Rendering:
            prompt = with_defaults(spec).chat_prompt(request).prompt
            if isinstance(prompt, ImagePrompt):
                return lifecycle.Rendering(CountImagePrompt(prompt))
            return lifecycle.Rendering(Tokenize(str(prompt), as_prompt=True))

        return int(self._supervisor.call(self._supervisor.rendered(render)))

    def _embed(self, command: Embed) -> Results:
        return inputs.embed(self._supervisor, command)

    def _tokenize(self, command: Tokenize) -> list[int]:
        return list(inputs.ask(self._supervisor, command))

    def _detokenize(self, command: Detokenize) -> str:
        return str(inputs.ask(self._supervisor, command))

    def _wait_until_loaded(self) -> Ready:
        ready: Ready = self._supervisor.call(lifecycle.LoadModel())
        return ready


# The functions from here on are for the server, and are not part of the public API.


def unload_when_idle(model: Model) -> None:
    """Has a model unload once, as soon as it has no request. It returns at once."""
    _local(model)._supervisor.post(lifecycle.UnloadWhenIdle())


def seconds_until_unload(model: Model) -> float:
    """Returns how long the model stays loaded if no further request comes, which may be infinite."""
    state = _local(model)._supervisor.synced_state()
    idle_s = 0 if state.request_count else time.monotonic() - state.last_used
    return max(0, state.idle_unload_s - idle_s)


def failover_notices(model: Model) -> Callable[[], str | None]:
    """Returns a function that tells of each failover and wait from now on, once. It waits for nothing."""
    supervisor = _local(model)._supervisor
    told: list[object] = [supervisor.state.failover_cause]

    def next_notice() -> str | None:
        state = supervisor.state
        if state.failover_cause not in told:
            told.append(state.failover_cause)
            return f"{state.failover_cause}\nThe server loads {model.name} again, and the reply will go on."
        if isinstance(state.error, AbsentWorkerError) and (names := awaited(state.error)) not in told:
            told.append(names)
            return f"{model.name} doesn't fit without {names}, and waits for that."
        return None

    return next_notice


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
        seconds=inputs.seconds(seconds, "The time limit"),
        ends_when_unsure=ends_when_unsure,
    )
    return _local(model)._complete(checks.text("The prefix", prefix), infill, options)


def token_pieces(model: Model, tokens: Iterable[int]) -> list[bytes]:
    """Returns each token's bytes, which need not be whole characters."""
    return list(inputs.ask(_local(model)._supervisor, Detokenize(inputs.token_ids("tokens", tokens), as_pieces=True)))


def render_chat(model: Model, messages: Conversation, *, system: str | None = None, **options: Any) -> str:
    """Returns the prompt that `chat` would make, and loads nothing. It takes the options of `count_tokens`."""
    checks.known_names("option of a chat's prompt", options, CHAT_OPTIONS)
    prompt = spec_of(model.info()).chat_prompt(chat_request_of(messages, system, options)).prompt
    return prompt.text if isinstance(prompt, ImagePrompt) else str(prompt)


def busy_slots(model: Model) -> list[SlotReport]:
    """Describes the choices that are running, oldest first. It waits for the present step, and loads nothing."""
    return list(_local(model)._supervisor.call(lifecycle.GetSlots()) or ())


def _local(model: Model) -> LocalModel:
    assert isinstance(model, LocalModel)
    return model
