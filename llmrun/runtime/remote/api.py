"""Defines `llmrun.connect`, and finds the server of this user's that has a model."""

import contextlib
import os
from collections.abc import Sequence

from llmrun.config import checks
from llmrun.errors import Error, UnknownModelError
from llmrun.runtime.model import Model
from llmrun.runtime.remote.connection import DEFAULT_URL, PREFIX, QUICK_S, Json, Server
from llmrun.runtime.remote.model import RemoteModel
from llmrun.store.fetch import path_on_disk
from llmrun.store.library import Library, PathName


def connect(url: str | None = None, model: PathName | None = None, api_key: str | None = None) -> Model:
    """Returns a running server's model, with the calls, replies and errors of one that `load` returns.

    With no `url`, it is a server that this user runs here, which needs no key, or else the one at 127.0.0.1:8080.
    With no `model`, it is that server's default, or the only one that it has loaded. Connecting loads nothing.
    """
    servers = [Server.at(url, api_key)] if url is not None else Server.own() or [Server.at(DEFAULT_URL, api_key)]
    if model is None:
        return find_model(servers, {})
    name = checks.c_text("model", os.fspath(model) if isinstance(model, os.PathLike) else model)
    with contextlib.suppress(UnknownModelError):
        if not os.path.isfile(name):  # noqa: PTH113
            return find_model(servers, {"model": name})
    return find_model(servers, same_model_as(name, Library()))


def same_model_as(reference: str, library: Library) -> Json:
    """Returns the query for the model that `llmrun.load` would take a reference for: its name, and its file if any."""
    file = None
    with contextlib.suppress(Error):  # only the server may know the name, or have the presets from before a bad edit
        preset = library.preset_named(reference)
        model = preset.model if preset else reference
        copy = library.external_copy(model)
        file = copy.path if copy else path_on_disk(model)
    if file is None:
        return {"model": reference}
    return {"model": reference, "file": os.path.realpath(file), "is_preset": bool(preset and preset.has_own_options)}


def find_model(servers: Sequence[Server], query: Json) -> RemoteModel:
    """Returns the model of the first server that has it. If none has, it raises the first one's error."""
    errors = []
    for server in servers:
        try:
            found = server.call(f"{PREFIX}/find", query, QUICK_S).get("result")
            if not isinstance(found, dict):
                raise server.not_llmrun()
            return RemoteModel(server, found["name"], tuple(found["aliases"]))
        except Error as error:
            errors.append(error)
    raise errors[0]
