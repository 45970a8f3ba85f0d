"""This module gets the release's files from where LLMRUN_PREBUILT says, and checks their pinned hashes."""

import os
import re
from http import HTTPStatus
from pathlib import Path

from llmrun.errors import SetupError
from llmrun.system.download import Chunks, body_from, range_headers, resume_until_whole, sha256_of
from llmrun.system.progress import progress
from llmrun.toolchain.archives import PinnedFile, release
from llmrun.toolchain.steps import toolchain_folder

VARIABLE = "LLMRUN_PREBUILT"

_CONNECT_TIMEOUT_S = 5
_READ_TIMEOUT_S = 8


class MirrorUnreachableError(SetupError):
    """The mirror gives no answer, so its other files need not be asked for."""


def is_off() -> bool:
    """True if the user wants no archive to be fetched."""
    return os.environ.get(VARIABLE, "").strip().lower() == "off"


class Mirror:
    """The URL or folder that holds the release's files. An error's message is a reason that fits into a line."""

    def __init__(self) -> None:
        self._place = os.environ.get(VARIABLE, "").strip() or release().url
        self._is_url = bool(re.match(r"https?://", self._place, re.IGNORECASE))
        self._has_answered = False

    def __str__(self) -> str:
        """Returns the place without a password, since workers show it to their clients."""
        return re.sub(r"(?<=//)[^/]*@", "", self._place) if self._is_url else self._place

    def fetch(self, file: PinnedFile) -> Path:
        """Returns the path of the file, once it has the pinned hash. Raises SetupError."""
        return self._download(file) if self._is_url else self._find(file)

    def discard(self, file: PinnedFile) -> None:
        """Deletes llmrun's download of the file. One in the user's folder stays."""
        _download_path(file).unlink(missing_ok=True)

    def _find(self, file: PinnedFile) -> Path:
        folder = Path(os.path.expanduser(self._place))  # noqa: PTH111 (Path's own raises for an unknown ~user)
        if not folder.is_dir():
            raise MirrorUnreachableError(f"{VARIABLE} is {self._place!r}, which is no URL, no folder and not `off`")
        path = folder / file.name
        if not path.is_file():
            raise SetupError(f"{folder} has no {file.name}")
        if sha256_of(path) != file.sha256:
            raise SetupError(_wrong_hash(file))
        return path

    def _download(self, file: PinnedFile) -> Path:
        path = _download_path(file)
        path.parent.mkdir(parents=True, exist_ok=True)
        attempts = 2 if path.exists() else 1  # The part from an earlier run may be what is damaged.
        for _ in range(attempts):
            self._resume(file, path)
            if sha256_of(path) == file.sha256:
                return path
            path.unlink()
        raise SetupError(_wrong_hash(file))

    def _resume(self, file: PinnedFile, path: Path) -> None:
        import httpx2  # A clone's set-up imports this module before any package is installed.

        def chunks_from(first: int) -> Chunks:
            timeout = httpx2.Timeout(_READ_TIMEOUT_S, connect=_CONNECT_TIMEOUT_S)
            url = f"{self._place.rstrip('/')}/{file.name}"
            headers = range_headers(first)
            with httpx2.stream("GET", url, headers=headers, timeout=timeout, follow_redirects=True) as response:
                self._has_answered = True
                if response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                    raise ConnectionError("the file there is too short")
                response.raise_for_status()
                yield from body_from(response, first)

        def is_permanent(error: Exception) -> bool:
            if isinstance(error, httpx2.HTTPStatusError):
                return not error.response.is_server_error
            return not (self._has_answered and isinstance(error, httpx2.TransportError))

        try:
            with progress(f"Downloading {file.name}", file.size_bytes, file.sha256) as show:
                resume_until_whole(path, file.size_bytes, chunks_from, is_permanent, show)
        except httpx2.HTTPStatusError as error:
            raise SetupError(f"{self} answered {error.response.status_code} for {file.name}") from None
        except (httpx2.HTTPError, httpx2.InvalidURL, ConnectionError, ValueError) as error:
            cause = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
            if not self._has_answered:
                raise MirrorUnreachableError(f"{self} can't be reached ({cause})") from None
            arrived = f"{path.stat().st_size:,} of {file.size_bytes:,} bytes"
            raise SetupError(f"the download of {file.name} stopped at {arrived} ({cause})") from None


def _download_path(file: PinnedFile) -> Path:
    """Returns where a download lies, whole or not. Names recur between releases, and hashes don't."""
    return toolchain_folder() / "archive-downloads" / f"{file.sha256[:12]}-{file.name}"


def _wrong_hash(file: PinnedFile) -> str:
    return f"{file.name} doesn't have the pinned SHA-256, so it was not unpacked"
