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
    from llmrun.params import ModelParams
    from llmrun.plans import Plan
    from llmrun.reply import Chunk, Reply, ToolCall
    from llmrun.runtime.loading import load
    from llmrun.runtime.model import Model
    from llmrun.runtime.planning import plan
    from llmrun.runtime.pool import Pool
    from llmrun.runtime.stream import Stream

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
    "load",
    "plan",
]

# Imported on first use: set-up imports this package before its dependencies exist, and `--help` needs none of them.
_HOMES = {
    "Chunk": "reply",
    "Model": "runtime.model",
    "ModelParams": "params",
    "Plan": "plans",
    "Pool": "runtime.pool",
    "Reply": "reply",
    "Stream": "runtime.stream",
    "ToolCall": "reply",
    "load": "runtime.loading",
    "plan": "runtime.planning",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'llmrun' has no attribute {name!r}")
        return getattr(importlib.import_module(f"llmrun.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
