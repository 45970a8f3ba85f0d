"""Finds the model for a chat: in this user's running server if that has it, and otherwise in a load of its own."""

import contextlib
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from llmrun import ArgumentError, Error, Model, UnknownModelError
from llmrun.cli.output import say
from llmrun.config.load_options import CHAT_DEFAULT_NAMES, OPTION_NAMES, OPTIONS
from llmrun.config.rope import ROPE_OPTIONS
from llmrun.runtime.api import unloaded
from llmrun.runtime.info import spec_of
from llmrun.runtime.remote.api import connect, find_model, same_model_as
from llmrun.runtime.remote.connection import Server
from llmrun.runtime.remote.model import RemoteModel
from llmrun.store.catalogue import catalogue
from llmrun.store.library import Library
from llmrun.store.presets import index_by_name
from llmrun.store.references import in_catalogue

NO_SERVER = "none"

# These describe the first model's own files and shape, so /model doesn't pass them on.
_FOR_ONE_MODEL = (
    *("lora", "mmproj", "pooling", "chat_template_file", "metadata_overrides", "draft_model", "draft_context"),
    *("layers", "tensor_overrides", "cpu_experts", "moe_cache_mib", *ROPE_OPTIONS),
)


class Opened(NamedTuple):
    """Is a model that may not be loaded yet, with its preset's system prompt if it is this process's own."""

    model: Model
    system: str | None = None


class ModelSource:
    """Opens the models of one `llmrun chat`, with its load options. `server` and `api_key` are those of its flags."""

    def __init__(self, keywords: Mapping[str, Any], server: str | None, api_key: str | None) -> None:
        self._keywords = {name: value for name, value in keywords.items() if name not in CHAT_DEFAULT_NAMES}
        self._server = server
        self._api_key = api_key
        self._library = Library(keywords["presets"], keywords["models_dir"])
        if self._load_flags and server not in (None, NO_SERVER):
            raise ArgumentError(
                f"A load option ({self._load_flags}) can't change the model of the server at {server}. Leave out the "
                "flag or its variable, or give --server none."
            )

    def open(self, reference: str | None) -> Opened:
        """Returns the model, and says which server has it, if any. None is the server's model, or else the default."""
        model = self._on_server(reference)
        if model and self._load_flags:
            reason = f"a load option ({self._load_flags}) needs a second load"
            say(f"The server at {model.server.url} has {model.name}, but {reason}.")
        elif model:
            say(f"Using {model.name} on the server at {model.server.url}.")
            return Opened(model)
        preset = self._library.preset_named(reference) or self._library.plain_preset("", "")
        keywords = dict(self._keywords)
        keywords["system"] = ""  # the conversation holds it instead, where /system can change or remove it
        if keywords["parallel"] is None and "parallel" not in preset.load_keywords:
            keywords["parallel"] = 1  # a chat sends one request at a time
        return Opened(unloaded(reference, **keywords), preset.load_keywords.get("system"))

    def open_another(self, reference: str) -> Opened:
        """Does what `open` does, without the options that were for the first model alone."""
        self._keywords = {name: value for name, value in self._keywords.items() if name not in _FOR_ONE_MODEL}
        return self.open(reference)

    def names(self) -> list[str]:
        """Returns the models that /model can take without a download."""
        names = []
        if self._server in (None, NO_SERVER):
            names += [each.name for each in self._library.on_disk()]
            with contextlib.suppress(ArgumentError):  # a server goes on with the presets from before a bad edit
                names += index_by_name(self._library.presets.values())
        for server in self._servers():
            with contextlib.suppress(Error):
                names += [name for each in server.models() for name in (each["name"], *each["aliases"])]
        return sorted(set(names))

    def is_model(self, text: str) -> bool:
        """Says whether a text is the name or the path of a model that is here, in the catalogue or on the server."""
        return bool(in_catalogue(text, None)) or os.path.lexists(text) or text in self.names()

    @property
    def _load_flags(self) -> str:
        given = [name for name in OPTION_NAMES if self._keywords.get(name) is not None]
        return " ".join(OPTIONS[name].flags[0].names[0] for name in given)

    def _servers(self) -> list[Server]:
        if self._server is None:
            return Server.own()
        return [] if self._server == NO_SERVER else [Server.at(self._server, self._api_key)]

    def _on_server(self, reference: str | None) -> RemoteModel | None:
        if self._server not in (None, NO_SERVER):
            named = connect(self._server, reference, self._api_key)
            assert isinstance(named, RemoteModel)
            return named
        servers = self._servers()
        if reference is None and (model := next(filter(None, map(_chat_model_of, servers)), None)):
            return model
        query = same_model_as(reference or catalogue().default, self._library) if servers else {}
        for server in servers:
            try:
                return find_model([server], query)
            except UnknownModelError:
                pass
            except Error as error:
                say(f"The server at {server.url} is not used. {error}")
        return None


def _chat_model_of(server: Server) -> RemoteModel | None:
    """Returns a server's default model if that chats, or else the first that it has loaded and that does."""
    queries: list[dict[str, Any]] = [{}]
    with contextlib.suppress(Error):
        queries += [{"model": each["name"]} for each in server.models() if each["state"] != "unloaded"]
    for query in queries:
        with contextlib.suppress(Error):
            model = find_model([server], query)
            if "completion" in model.info().capabilities:
                return model
    return None


def load(model: Model) -> None:
    """Waits until the model is loaded, and says where it is."""
    if model.status()["state"] != "ready":
        say(f"Loading {model.name}...")
        say(f"{model.load()}.")


def check_sees(model: Model) -> None:
    """Raises ArgumentError if the model has no vision. It loads nothing."""
    info = model.info()
    if "vision" in info.capabilities:
        return
    why = "the server has no projector for it." if isinstance(model, RemoteModel) else spec_of(info).vision.why_none
    raise ArgumentError(
        f"{model.name} has no vision: {why} Give its projector with --mmproj, or take a model that sees, such as "
        "gemma3:4b."
    )
