"""Downloads a large file of known size in a way that survives lost connections and Ctrl-C."""

import contextlib
import hashlib
import time
from collections.abc import Callable, Generator, Mapping
from http import HTTPStatus
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:
    from httpx2 import Response

_MAX_ATTEMPTS_WITHOUT_PROGRESS = 4
_RETRY_STEP_S = 0.3

Chunks: TypeAlias = Generator[bytes, None, None]


def resume_until_whole(
    partial: Path,
    size_bytes: int,
    chunks_from: Callable[[int], Chunks],
    is_permanent: Callable[[Exception], bool],
    show: Callable[[float], None],
) -> None:
    """Appends to the partial file until it is whole. `chunks_from` yields the remote file from a byte on.

    Raises an error that `is_permanent`, or the last one when several attempts in a row have added nothing.
    """
    partial.touch()
    failures = 0
    while (bytes_before := partial.stat().st_size) < size_bytes:
        problem: Exception = ConnectionError("the server sent no data")
        try:
            _append(partial, size_bytes, chunks_from, show)
        except Exception as error:
            if is_permanent(error):
                raise
            problem = error
        failures = 0 if partial.stat().st_size > bytes_before else failures + 1
        if failures == _MAX_ATTEMPTS_WITHOUT_PROGRESS:
            raise problem
        time.sleep(_RETRY_STEP_S * failures)


def range_headers(first: int, last: int | None = None) -> Mapping[str, str]:
    """Returns the headers that ask for a file from byte `first` on."""
    return {"Accept-Encoding": "identity", "Range": f"bytes={first}-{'' if last is None else last}"}


def body_from(response: "Response", first: int) -> Chunks:
    """Yields the answer to a request with `range_headers`, from byte `first` on. It may go on past the range's end."""
    # A server without ranges starts from the beginning.
    skip_bytes = 0 if response.status_code == HTTPStatus.PARTIAL_CONTENT else first
    for chunk in response.iter_bytes():
        yield chunk[skip_bytes:]
        skip_bytes = max(0, skip_bytes - len(chunk))


def sha256_of(path: Path) -> str:
    with path.open("rb") as data:
        return hashlib.file_digest(data, "sha256").hexdigest()


def _append(
    partial: Path, size_bytes: int, chunks_from: Callable[[int], Chunks], show: Callable[[float], None]
) -> None:
    with partial.open("ab") as sink, contextlib.closing(chunks_from(sink.tell())) as chunks:
        for chunk in chunks:
            sink.write(chunk)
            show(sink.tell() / size_bytes)
            if sink.tell() > size_bytes:  # The hash will refuse it, and a server must not fill the disk.
                return
