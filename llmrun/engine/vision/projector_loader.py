"""Loads a model's projector when an image first needs it, so that a model that gets only text pays nothing for it."""

import threading
from collections.abc import Callable
from pathlib import Path

from llmrun.config.context_params import ContextParams
from llmrun.config.projector import Projector
from llmrun.engine.protocol import Notice
from llmrun.errors import ModelError
from llmrun.native.model import NativeModel
from llmrun.native.projector import NativeProjector
from llmrun.types.devices import Device


class ProjectorLoader:
    """Holds the loaded projector. Any thread may call it, and one that has the projector keeps it from being freed."""

    def __init__(
        self,
        model: NativeModel,
        projector: Projector,
        gpu: Device | None,
        threads: int,
        params: ContextParams,
        warn: Callable[[Notice], None],
    ) -> None:
        self._model = model
        self._projector = projector
        self._gpu = gpu
        self._threads = threads
        self._warn = warn
        self.name = projector.path.name
        self.ubatch_size = min(params.ubatch_size, params.batch_size)
        self.identity = _identity_of(projector.path)  # changes with the file
        self._lock = threading.Lock()
        self._loaded: NativeProjector | None = None

    @property
    def is_loaded(self) -> bool:
        return self._loaded is not None

    def get(self) -> NativeProjector:
        """Returns the projector, on the CPU if the GPU no longer has room. Raises an Error if it can't be loaded."""
        with self._lock:
            loaded = self._loaded or self._load()
            self._loaded = loaded
            return loaded

    def unload(self) -> None:
        self._loaded = None

    def leave_gpu(self) -> None:
        """Has the projector load on the CPU from now on, and tells the user."""
        if self._gpu:
            self._warn(Notice(f"{self._gpu.name} has no room for {self.name}. Until a reload, the CPU encodes images."))
        self._gpu = None
        self._loaded = None

    def _load(self) -> NativeProjector:
        if _identity_of(self._projector.path) != self.identity:
            raise ModelError(f"The projector {self._projector.path} has changed or is gone. Reload the model.")
        try:
            return NativeProjector(self._model, self._projector, self._gpu, self._threads, self.ubatch_size)
        except ModelError:
            if not self._gpu:
                raise
        self.leave_gpu()
        return self._load()


def _identity_of(path: Path) -> str:
    try:
        stat = path.stat()
    except OSError:
        return ""
    return f"{stat.st_ino} {stat.st_size} {stat.st_mtime_ns}"
