"""This module finds the weights that ggml uploads in the model's files, so that the relay need not hold them.

llama.cpp uploads to one worker after another. The relay keeps only where each piece lies, and lets llama.cpp go on,
while each worker's link reads its pieces again at its own pace. So the workers load side by side.
"""

import threading
from pathlib import Path
from typing import NamedTuple

from llmrun.cluster.wire.weight_dedup import Place
from llmrun.errors import ModelError
from llmrun.store.gguf_header import Header


class _File:
    """An open file that any thread may read. It stays the same one if another is renamed into its place."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file = path.open("rb")
        self.size_bytes = self._file.seek(0, 2)
        self._lock = threading.Lock()

    def read(self, offset: int, size_bytes: int) -> bytes:
        with self._lock:
            self._file.seek(offset)
            return self._file.read(size_bytes)

    def close(self) -> None:
        self._file.close()


class FilePiece(NamedTuple):
    """A piece of weights that can be read again."""

    file: _File
    place: Place

    def read(self) -> bytes:
        """Returns the piece. Raises ModelError if the file no longer has it."""
        try:
            data = self.file.read(self.place.offset, self.place.size_bytes)
        except OSError as error:
            raise ModelError(f"{self.file.path} can't be read: {error.strerror}.") from None
        if len(data) < self.place.size_bytes:
            raise ModelError(f"{self.file.path} was cut short while it was being loaded. Fetch it again.")
        return data


class ModelFiles:
    """Keeps a model's files open until `close`. Any thread may call `find`."""

    def __init__(self, header: Header) -> None:
        self._starts = {name.encode(): start for name, start in header.tensor_starts.items()}
        try:
            self._files = {path: _File(path) for path in {path for path, _ in self._starts.values()}}
        except OSError as error:
            raise ModelError(f"{error.filename} can't be read: {error.strerror}.") from None

    def find(self, tensor_name: bytes, offset: int, data: bytes) -> FilePiece | None:
        """Returns where `data` lies, if it is what the file has at that offset of that tensor."""
        if tensor_name not in self._starts:
            return None
        path, start = self._starts[tensor_name]
        file = self._files[path]
        if file.read(start + offset, len(data)) != data:
            return None
        return FilePiece(file, Place(file.size_bytes, start + offset, len(data)))

    def close(self) -> None:
        for file in self._files.values():
            file.close()
