"""This module downloads files of a Hugging Face repository into the ordinary Hugging Face cache."""

import contextlib
import functools
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub as hf
from filelock import FileLock
from huggingface_hub import constants, errors
from huggingface_hub.file_download import are_symlinks_supported
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from llmrun.errors import ModelError
from llmrun.store.gguf_header import holds_header
from llmrun.store.gguf_kinds import candidate_sizes
from llmrun.store.synthetic_gguf import extend
from llmrun.system.download import Chunks, body_from, range_headers, resume_until_whole, sha256_of
from llmrun.system.progress import progress

_LISTING_TIMEOUT_S = 15
_FIRST_READ_BYTES = 2**18
_MAX_HEADER_BYTES = 2**28
_PROXY_VARIABLES = ("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY")
_PROXY_URL = re.compile(r"(https?|socks5h?)://.*|(?!.*://).*", re.IGNORECASE)  # With no scheme, it is HTTP.


class HubUnreachableError(ModelError):
    """The hub gave no usable answer, so a cached copy may be tried."""


@dataclass(frozen=True)
class RemoteFile:
    """A file's size and hash, as the hub lists them."""

    size_bytes: int
    sha256: str | None = None  # known for large files


@dataclass(frozen=True)
class Snapshot:
    """The files of a repository at one commit, and their places in the cache, whether or not they are there yet."""

    repo: str
    commit: str
    files: dict[str, RemoteFile]

    @property
    def folder(self) -> Path:
        return _repo_folder(self.repo) / "snapshots" / self.commit

    @property
    def sizes(self) -> dict[str, int]:
        """Returns each file's size in bytes, by name."""
        return {name: file.size_bytes for name, file in self.files.items()}

    def blob(self, name: str) -> Path | None:
        """Returns where the cache keeps a large file's contents, or None for a file whose hash is unknown."""
        sha256 = self.files[name].sha256 or ""
        return _repo_folder(self.repo) / "blobs" / sha256 if re.fullmatch(r"[0-9a-f]{64}", sha256) else None

    def partial(self, name: str) -> Path | None:
        """Returns where those contents lie while they are downloaded."""
        blob = self.blob(name)
        return blob.with_suffix(".incomplete") if blob else None

    def has(self, name: str) -> bool:
        """True if the file's contents are in the cache, perhaps for another commit."""
        return any(path and path.exists() for path in (self.folder / name, self.blob(name)))


def latest(repo: str) -> Snapshot:
    """Lists the repository's latest commit. Raises HubUnreachableError, or ModelError if the hub refuses."""
    try:
        info = hf.HfApi().model_info(repo, files_metadata=True, timeout=_LISTING_TIMEOUT_S)
        listed = [file for file in info.siblings or () if _is_safe_path(file.rfilename)]
        files = {file.rfilename: _remote_file(repo, info.sha, file) for file in listed}
    except Exception as error:
        raise _explain(repo, error) from error
    if not re.fullmatch(r"[0-9a-f]{40}", info.sha or ""):
        raise ModelError(f"The hub named no commit for {repo}. Check HF_ENDPOINT.")
    return Snapshot(repo, str(info.sha), files)


def cached(repo: str) -> Snapshot | None:
    """Returns the cache's snapshot of the repository that has the most bytes, whichever program put it there."""
    snapshots = []
    for folder in _repo_folder(repo).glob("snapshots/*"):
        names = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
        files = {name: RemoteFile(size_bytes) for name, size_bytes in candidate_sizes(folder, names).items()}
        snapshots.append(Snapshot(repo, folder.name, files))
    return max(snapshots, key=lambda each: sum(each.sizes.values()), default=None)


def fetch(snapshot: Snapshot, name: str) -> None:
    """Puts a file into the snapshot's folder. A large one resumes, and is checked against its SHA-256."""
    if (snapshot.folder / name).exists():
        return
    blob = snapshot.blob(name)
    partial = snapshot.partial(name)
    try:
        if blob and partial:
            _fetch_blob(snapshot, name, blob, partial)
        if not (snapshot.folder / name).exists():  # With the blob in place, this only links it.
            hf.hf_hub_download(snapshot.repo, name, revision=snapshot.commit, tqdm_class=_SilentProgressBar)
    except ModelError:
        raise
    except Exception as error:
        raise _explain(snapshot.repo, error) from error


def read_part(snapshot: Snapshot, name: str, start: int, count: int) -> bytes:
    """Returns `count` bytes of a file from `start` on, or fewer at its end. Nothing is stored."""
    url = hf.hf_hub_url(snapshot.repo, name, revision=snapshot.commit)
    data = bytearray()
    try:
        if (snapshot.folder / name).exists():
            with (snapshot.folder / name).open("rb") as file:
                file.seek(start)
                return file.read(count)
        with contextlib.closing(_chunks(url, start, start + count - 1)) as chunks:
            for chunk in chunks:
                data += chunk
                if len(data) >= count:
                    break
    except Exception as error:
        raise _explain(snapshot.repo, error) from error
    return bytes(data[:count])


def fetch_headers(snapshot: Snapshot, shards: Sequence[str], scratch: Path) -> Path:
    """Writes a GGUF's files into `scratch` with a hole for their weights, and returns the first."""
    for name in shards:
        path = scratch / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(_read_header(snapshot, name))
        extend(path, snapshot.files[name].size_bytes)
    return scratch / shards[0]


def _read_header(snapshot: Snapshot, name: str) -> bytes:
    """Returns the start of a file, doubled in length until it holds the header, whose length GGUF doesn't state."""
    start = b""
    while True:
        more = read_part(snapshot, name, len(start), max(_FIRST_READ_BYTES, len(start)))
        if not more or len(start) > _MAX_HEADER_BYTES:
            raise ModelError(f"The header of {name} in {snapshot.repo} doesn't end. Try another quant.")
        start += more
        if holds_header(start, snapshot.files[name].size_bytes):
            return start


def _is_safe_path(name: str) -> bool:
    """True if a name from the hub stays inside the snapshot's folder, on any system."""
    parts = re.split(r"[/\\:]", name)
    return "" not in parts and ".." not in parts


def _remote_file(repo: str, commit: str | None, listed: Any) -> RemoteFile:
    """Returns the size and hash of a file in the hub's listing."""
    if listed.lfs:
        return RemoteFile(listed.size or 0, listed.lfs.sha256)
    if not listed.rfilename.endswith((".gguf", ".safetensors")):
        return RemoteFile(listed.size or 0)
    # Mirrors may list names alone. A large file's ETag is its SHA-256.
    url = hf.hf_hub_url(repo, listed.rfilename, revision=commit)
    metadata = hf.get_hf_file_metadata(url, timeout=_LISTING_TIMEOUT_S)
    return RemoteFile(metadata.size or 0, metadata.etag)


class _SilentProgressBar(hf.utils.tqdm):  # type: ignore[name-defined,misc]
    def __init__(self, *args: object, **keywords: object) -> None:
        super().__init__(*args, **{**keywords, "disable": True})


def _fetch_blob(snapshot: Snapshot, name: str, blob: Path, partial: Path) -> None:
    """Downloads a large file's contents. huggingface_hub would delete the partial file when it is interrupted.

    They become the blob. Without symlinks, as on Windows, they move into the snapshot, where a blob would be copied.
    """
    repo_folder = blob.parents[1]
    lock = repo_folder.parent / ".locks" / repo_folder.name / f"{blob.name}.lock"  # huggingface_hub takes it too.
    for folder in (blob.parent, lock.parent):
        folder.mkdir(parents=True, exist_ok=True)
    in_snapshot = snapshot.folder / name
    with FileLock(lock):
        if not (blob.exists() or in_snapshot.exists()):
            _download_checked(snapshot, name, partial)
            partial.replace(blob)
        if blob.exists() and not are_symlinks_supported(repo_folder) and not _is_linked(blob):
            in_snapshot.parent.mkdir(parents=True, exist_ok=True)
            blob.replace(in_snapshot)


def _is_linked(blob: Path) -> bool:
    """True if a snapshot links to the blob, as it does if a program with the right to make links downloaded it."""
    return any(each.resolve() == blob.resolve() for each in blob.parents[1].glob("snapshots/**/*"))


def _download_checked(snapshot: Snapshot, name: str, partial: Path) -> None:
    """Returns once the partial file is whole and has the listed SHA-256."""
    file = snapshot.files[name]
    url = hf.hf_hub_url(snapshot.repo, name, revision=snapshot.commit)
    with progress(f"Downloading {name}", file.size_bytes, file.sha256) as show:
        for _ in range(2):  # The part from an earlier run may be what is damaged.
            resume_until_whole(partial, file.size_bytes, functools.partial(_chunks, url), _is_permanent, show)
            if sha256_of(partial) == file.sha256:
                return
            partial.write_bytes(b"")
    raise ModelError(f"{name} of {snapshot.repo} arrived damaged twice. Check any proxy, and try again.")


def _is_permanent(error: Exception) -> bool:
    """True for a refusal or a fault of the disk, which would only happen again."""
    is_server_error = isinstance(error, errors.HfHubHTTPError) and error.response.status_code >= 500
    return isinstance(error, OSError) and not is_server_error


def _chunks(url: str, first: int, last: int | None = None) -> Chunks:
    """Yields a file from byte `first` on. A server without ranges goes on past `last`."""
    headers = {**build_hf_headers(), **range_headers(first, last)}
    timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
    with hf.get_session().stream("GET", url, headers=headers, timeout=timeout, follow_redirects=True) as response:
        hf_raise_for_status(response)
        yield from body_from(response, first)


def _repo_folder(repo: str) -> Path:
    return Path(constants.HF_HUB_CACHE) / f"models--{repo.replace('/', '--')}"


def _explain(repo: str, error: Exception) -> ModelError:
    """Returns the error to show a user for whatever huggingface_hub or the disk has raised."""
    if isinstance(error, errors.GatedRepoError):
        return ModelError(f"{repo} is gated. Accept its terms at huggingface.co/{repo}, then set HF_TOKEN.")
    is_refused = isinstance(error, errors.HfHubHTTPError) and error.response.status_code in (401, 403, 404)
    if is_refused or isinstance(error, errors.HFValidationError):
        return ModelError(
            f"There is no file or folder {repo} here, and the hub has no such repository or won't show it. "
            "Check the spelling; a private one needs HF_TOKEN."
        )
    if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
        return ModelError(f"{repo} can't be stored in {constants.HF_HUB_CACHE}: {error.strerror}. Fix that and retry.")
    proxies = [name for name in os.environ if name.upper() in _PROXY_VARIABLES and os.environ[name]]
    # The HTTP client refuses such a proxy even for a host in NO_PROXY.
    if unusable := [name for name in proxies if not _PROXY_URL.fullmatch(os.environ[name])]:
        return HubUnreachableError(
            f"{repo} can't be fetched: {unusable[0]} names a kind of proxy that llmrun can't use. Start it with "
            "http://, https://, socks5:// or socks5h://, or unset it."
        )
    cause = str(error).strip().partition("\n")[0] or type(error).__name__
    suspects = f"the network and the proxy in {', '.join(proxies)}," if proxies else "the network"
    return HubUnreachableError(
        f"{repo} can't be fetched from {constants.ENDPOINT}: {cause}. Check {suspects} and run this again; "
        "what has arrived is kept."
    )
