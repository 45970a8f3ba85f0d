"""Fetches files of a Hugging Face repository into the ordinary Hugging Face cache."""

import contextlib
import hashlib
import re
import time
from collections.abc import Callable, Generator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub as hf
from filelock import FileLock
from huggingface_hub import constants, errors
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from llmrun.errors import ModelError
from llmrun.store.progress import progress

_LISTING_TIMEOUT_S = 15
_ATTEMPTS_WITHOUT_PROGRESS = 4


class HubUnreachableError(ModelError):
    pass


@dataclass(frozen=True)
class RemoteFile:
    size: int
    sha256: str | None = None  # known for large files


@dataclass(frozen=True)
class Snapshot:
    repo: str
    commit: str
    files: dict[str, RemoteFile]

    @property
    def folder(self) -> Path:
        return _repo_folder(self.repo) / "snapshots" / self.commit

    def blob(self, name: str) -> Path | None:
        """Where a large file's contents go."""
        sha256 = self.files[name].sha256 or ""
        return _repo_folder(self.repo) / "blobs" / sha256 if re.fullmatch(r"[0-9a-f]{64}", sha256) else None

    def partial(self, name: str) -> Path | None:
        return blob.with_suffix(".incomplete") if (blob := self.blob(name)) else None

    def has(self, name: str) -> bool:
        """Whether the file's contents are in the cache, perhaps for another commit."""
        return any(path and path.exists() for path in (self.folder / name, self.blob(name)))


def latest(repo: str) -> Snapshot:
    def describe(file: Any) -> RemoteFile:
        if file.lfs or not file.rfilename.endswith((".gguf", ".safetensors")):
            return RemoteFile(file.size or 0, file.lfs.sha256 if file.lfs else None)
        # Mirrors may list names alone. A large file's ETag is its SHA-256.
        url = hf.hf_hub_url(repo, file.rfilename, revision=info.sha)
        metadata = hf.get_hf_file_metadata(url, timeout=_LISTING_TIMEOUT_S)
        return RemoteFile(metadata.size or 0, metadata.etag)

    try:
        info = hf.HfApi().model_info(repo, files_metadata=True, timeout=_LISTING_TIMEOUT_S)
        listed = [file for file in info.siblings or () if not {"", ".."} & set(re.split(r"[/\\:]", file.rfilename))]
        files = {file.rfilename: describe(file) for file in listed}
    except Exception as error:
        raise _explain(repo, error) from error
    if not re.fullmatch(r"[0-9a-f]{40}", info.sha or ""):
        raise ModelError(f"The hub named no commit for {repo}. Check HF_ENDPOINT.")
    return Snapshot(repo, str(info.sha), files)


def cached(repo: str) -> Snapshot | None:
    """The fullest snapshot in the cache, whichever program put it there."""
    snapshots = [
        Snapshot(
            repo,
            folder.name,
            {p.relative_to(folder).as_posix(): RemoteFile(p.stat().st_size) for p in folder.rglob("*") if p.is_file()},
        )
        for folder in _repo_folder(repo).glob("snapshots/*")
    ]
    return max(snapshots, key=lambda each: sum(file.size for file in each.files.values()), default=None)


def fetch(snapshot: Snapshot, name: str) -> None:
    """Puts the file into the snapshot's folder."""
    if (snapshot.folder / name).exists():
        return
    try:
        if (blob := snapshot.blob(name)) and (partial := snapshot.partial(name)):
            _fetch_blob(snapshot, name, blob, partial)
        # With the blob in place, this only links it.
        hf.hf_hub_download(snapshot.repo, name, revision=snapshot.commit, tqdm_class=_Silent)
        if blob and not (snapshot.folder / name).is_symlink():  # without links, as on Windows, it has made a copy
            blob.unlink(missing_ok=True)
    except ModelError:
        raise
    except Exception as error:
        raise _explain(snapshot.repo, error) from error


def read_part(snapshot: Snapshot, name: str, start: int, count: int) -> bytes:
    """Fewer bytes only at the file's end. Nothing is stored."""
    url, data = hf.hf_hub_url(snapshot.repo, name, revision=snapshot.commit), bytearray()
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


class _Silent(hf.utils.tqdm):  # type: ignore[name-defined,misc]
    def __init__(self, *args: object, **keywords: object) -> None:
        super().__init__(*args, **{**keywords, "disable": True})


def _fetch_blob(snapshot: Snapshot, name: str, blob: Path, partial: Path) -> None:
    """huggingface_hub deletes a partial download when it is interrupted, so large files are fetched here."""
    lock = blob.parents[2] / ".locks" / blob.parents[1].name / f"{blob.name}.lock"  # the one that it takes too
    for folder in (blob.parent, lock.parent):
        folder.mkdir(parents=True, exist_ok=True)
    file = snapshot.files[name]
    url = hf.hf_hub_url(snapshot.repo, name, revision=snapshot.commit)
    with FileLock(lock):
        if blob.exists():
            return
        partial.touch()
        with progress(f"Downloading {name}", file.size) as show:
            for _ in range(2):  # the part from an earlier run may be what is damaged
                _complete(url, partial, file.size, show)
                with partial.open("rb") as data:
                    if hashlib.file_digest(data, "sha256").hexdigest() == file.sha256:
                        break
                partial.write_bytes(b"")
            else:
                raise ModelError(f"{name} of {snapshot.repo} arrived damaged twice. Check any proxy, and try again.")
        partial.replace(blob)


def _complete(url: str, partial: Path, size: int, show: Callable[[float], None]) -> None:
    failures = 0
    while (before := partial.stat().st_size) < size:
        problem: Exception = ConnectionError("the server sent no data")
        try:
            _append(url, partial, size, show)
        except OSError as error:
            if not isinstance(error, errors.HfHubHTTPError) or error.response.status_code < 500:
                raise
            problem = error
        except Exception as error:  # those of the HTTP client, which differs between versions of huggingface_hub
            problem = error
        failures = 0 if partial.stat().st_size > before else failures + 1
        if failures == _ATTEMPTS_WITHOUT_PROGRESS:
            raise problem
        time.sleep(0.3 * failures)


def _append(url: str, partial: Path, size: int, show: Callable[[float], None]) -> None:
    with partial.open("ab") as sink, contextlib.closing(_chunks(url, sink.tell())) as chunks:
        for chunk in chunks:
            sink.write(chunk)
            show(sink.tell() / size)
            if sink.tell() > size:
                return


def _chunks(url: str, first: int, last: int | None = None) -> Generator[bytes, None, None]:
    """A file from byte `first` on. A server without ranges goes on past `last`."""
    wanted = f"bytes={first}-{'' if last is None else last}"
    headers = {**build_hf_headers(), "Accept-Encoding": "identity", "Range": wanted}
    timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
    with hf.get_session().stream("GET", url, headers=headers, timeout=timeout, follow_redirects=True) as response:
        hf_raise_for_status(response)
        skip = 0 if response.status_code == 206 else first  # a server without ranges starts over
        for chunk in response.iter_bytes():
            yield chunk[skip:]
            skip = max(0, skip - len(chunk))


def _repo_folder(repo: str) -> Path:
    return Path(constants.HF_HUB_CACHE) / f"models--{repo.replace('/', '--')}"


def _explain(repo: str, error: Exception) -> ModelError:
    if isinstance(error, errors.GatedRepoError):
        return ModelError(f"{repo} is gated. Accept its terms at huggingface.co/{repo}, then set HF_TOKEN.")
    if isinstance(error, errors.HFValidationError) or (
        isinstance(error, errors.HfHubHTTPError) and error.response.status_code in (401, 403, 404)
    ):
        return ModelError(
            f"There is no file or folder {repo} here, and the hub has no such repository or won't show it. "
            "Check the spelling; a private one needs HF_TOKEN."
        )
    if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
        return ModelError(f"{repo} can't be stored in {constants.HF_HUB_CACHE}: {error.strerror}. Fix that and retry.")
    cause = str(error).strip().partition("\n")[0] or type(error).__name__
    return HubUnreachableError(
        f"{repo} can't be fetched from {constants.ENDPOINT}: {cause}. Check the network and run this again; "
        "what has arrived is kept."
    )
