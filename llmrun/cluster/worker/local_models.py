"""This module finds pieces of weights in the models that `llmrun ls` lists on the worker's machine.

The files are only read. Each piece is checked against its SHA-256, so a file that merely has the same size, or that is
damaged or changes meanwhile, costs only a transfer.
"""

import collections
import contextlib
import functools
import hashlib
from pathlib import Path

from llmrun.cluster.wire.weight_dedup import Place
from llmrun.errors import Error
from llmrun.store.gguf_header import shard_paths
from llmrun.store.library import Library


class LocalModels:
    """Serves one session, from one thread. It lists the folders once, when it is first asked."""

    def find(self, place: Place, digest: bytes) -> bytes | None:
        """Returns the piece at that place in a file of that size, if its SHA-256 is `digest`."""
        paths = self._paths_by_size[place.file_bytes]
        for path in paths:
            with contextlib.suppress(OSError, ValueError), path.open("rb") as file:
                file.seek(place.offset)
                data = file.read(place.size_bytes)
                if hashlib.sha256(data).digest() == digest:
                    paths.sort(key=lambda each: each != path)  # fine-tunes of one model may all have the same size
                    return data
        return None

    @functools.cached_property
    def _paths_by_size(self) -> dict[int, list[Path]]:
        found = collections.defaultdict(list)
        with contextlib.suppress(Error, OSError):
            for model in Library().on_disk():
                for path in shard_paths(model.path):
                    with contextlib.suppress(OSError):
                        found[path.stat().st_size].append(path)
        return found
