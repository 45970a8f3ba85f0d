"""Names all that decides what a model's KV cache holds, so that a stored state is never loaded by another model."""

from pathlib import Path

from llmrun.config.heads import Head
from llmrun.config.load_options import LoadOptions
from llmrun.config.rope import given_rope_options
from llmrun.store.gguf_header import Header, shard_paths
from llmrun.store.records import digest


def identity_of(header: Header, options: LoadOptions, backend: str) -> str:
    """Returns a short hash. `backend` has the version of llama.cpp, and the layout that it gave the cache.

    The placement and the drafter are no part of it, so an entry outlives a failover.
    """
    files = [*shard_paths(header.path), *options.lora]
    short_context = header.of_architecture("rope.scaling.original_context_length")
    parts = (
        backend,
        [_stamp(file) for file in files],
        options.cache_type_k,
        options.cache_type_v,
        sorted(given_rope_options(options).items()),
        options.params.metadata_overrides,
        short_context and (options.context or 0) > short_context,  # LongRoPE has other factors for a longer context
    )
    return digest(repr(parts))[:24]


def head_identity_of(head: Head | None) -> str:
    """Returns a short hash for the part of an entry that a draft head has made."""
    return digest(repr(head and (head.kind.name, head.path and _stamp(head.path))))[:24]


def _stamp(file: Path) -> tuple[int, ...]:
    """Returns what changes when a file is replaced or written to, even by a copy that keeps its time."""
    stat = file.stat()
    return stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
