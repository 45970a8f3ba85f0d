"""Run a GGUF model on the devices you have, in this machine and in others."""

import importlib
from typing import TYPE_CHECKING

from llmrun.errors import (
    ArgumentError,
    BusyError,
    ContextOverflowError,
    EngineError,
    Error,
    IncompleteError,
    ModelError,
    SetupError,
    TemplateError,
    UnknownModelError,
    WorkerError,
)

if TYPE_CHECKING:
    from llmrun.config.model_params import ModelParams
    from llmrun.outputs import Chunk, Reply, ToolCall
    from llmrun.runtime.api import load
    from llmrun.runtime.model import Model
    from llmrun.runtime.plan import plan
    from llmrun.runtime.pool import Pool
    from llmrun.runtime.remote.api import connect
    from llmrun.runtime.stream import Stream
    from llmrun.types.plans import Plan

__all__ = [
    "ArgumentError",
    "BusyError",
    "Chunk",
    "ContextOverflowError",
    "EngineError",
    "Error",
    "IncompleteError",
    "Model",
    "ModelError",
    "ModelParams",
    "Plan",
    "Pool",
    "Reply",
    "SetupError",
    "Stream",
    "TemplateError",
    "ToolCall",
    "UnknownModelError",
    "WorkerError",
    "connect",
    "load",
    "plan",
]

# Imported on first use: set-up imports this package before its dependencies exist, and `--help` needs none of them.
_LAZY_MODULES = {
    "Chunk": "outputs",
    "Model": "runtime.model",
    "ModelParams": "config.model_params",
    "Plan": "types.plans",
    "Pool": "runtime.pool",
    "Reply": "outputs",
    "Stream": "runtime.stream",
    "ToolCall": "outputs",
    "connect": "runtime.remote.api",
    "load": "runtime.api",
    "plan": "runtime.plan",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _LAZY_MODULES:
            raise AttributeError(f"module 'llmrun' has no attribute {name!r}")
        return getattr(importlib.import_module(f"llmrun.{_LAZY_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
