"""The other sides of pairings, on disk: a client's workers, or a worker's clients. Each has a file of its own."""

import logging
import re
import socket
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from itertools import count
from pathlib import Path

from filelock import FileLock

from llmrun.cluster.pairing.identity import fingerprint_of
from llmrun.errors import ArgumentError, Error
from llmrun.system.paths import data_folder
from llmrun.system.sockets import split_endpoint
from llmrun.system.stored_json import read_json, write_json

FORMAT_VERSION = 1

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,62}")
_DEVICE_LIKE = re.compile(r"(?i)cpu|none|(rpc|cuda|rocm|vulkan|mtl|sycl|htp|cann|musa)\d+")

_log = logging.getLogger("llmrun")
_reported: set[Path] = set()


@dataclass(frozen=True)
class Peer:
    name: str
    certificate: str
    endpoints: tuple[str, ...] = ()  # where a worker has been, the latest first

    @property
    def fingerprint(self) -> str:
        return fingerprint_of(self.certificate)


class Peers:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def all(self) -> list[Peer]:
        return sorted(filter(None, map(_read, self._folder.glob("*.json"))), key=lambda peer: peer.name)

    def has(self, fingerprint: str) -> bool:
        return self._path(fingerprint).exists()

    def add(self, peer: Peer) -> Peer:
        """As it is stored: with a number after its name, if another has that."""
        with self._lock():
            taken = {each.name.casefold() for each in self.all() if each.certificate != peer.certificate}
            peer = replace(peer, name=next(each for each in numbered(peer.name) if each.casefold() not in taken))
            self._write(peer)
        return peer

    def update(self, peer: Peer) -> None:
        with self._lock():
            if self.has(peer.fingerprint):  # it may have been unpaired since it was read
                self._write(peer)

    def remove(self, peer: Peer) -> None:
        try:
            with self._lock():
                self._path(peer.fingerprint).unlink(missing_ok=True)
        except OSError as error:
            raise self._unwritable(error) from None

    def _lock(self) -> FileLock:
        try:
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
            (path := self._folder / "lock").touch(0o600)
        except OSError as error:
            raise self._unwritable(error) from None
        return FileLock(path, mode=0o600)

    def _write(self, peer: Peer) -> None:
        try:
            write_json(self._path(peer.fingerprint), FORMAT_VERSION, asdict(peer), private=True)
        except OSError as error:
            raise self._unwritable(error) from None

    def _unwritable(self, error: OSError) -> Error:
        return Error(f"Can't write the pairings in {self._folder}: {error.strerror}. Mend that, and try again.")

    def _path(self, fingerprint: str) -> Path:
        return self._folder / f"{fingerprint}.json"


def client_folder() -> Path:
    return data_folder() / "cluster" / "client"


def paired_workers() -> Peers:
    return Peers(client_folder() / "workers")


def checked_name(name: object) -> str:
    """Names stand in flags, paths and terminals, beside those of devices."""
    if not isinstance(name, str) or not _NAME.fullmatch(name) or _DEVICE_LIKE.fullmatch(name):
        raise ArgumentError(
            f"{str(name)[:80]!r} can't name a machine. Use letters, digits and -_. such as attic, but no device's name."
        )
    return name


def machine_name() -> str:
    try:
        return checked_name(socket.gethostname().partition(".")[0].lower())
    except ArgumentError:
        return "machine"


def numbered(name: str) -> Iterator[str]:
    yield name
    yield from (f"{name[:56]}-{number}" for number in count(2))


def _read(path: Path) -> Peer | None:
    try:
        content = read_json(path, FORMAT_VERSION)
        peer = Peer(checked_name(content["name"]), content["certificate"], tuple(content["endpoints"]))
        for endpoint in peer.endpoints:
            split_endpoint(endpoint)
        if peer.fingerprint != path.stem:
            raise ValueError("holds another's certificate")
    except FileNotFoundError:
        return None
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        if path not in _reported:
            _reported.add(path)
            _log.warning("The pairing in %s can't be read (%s). Pair again, or delete that file.", path, error)
        return None
    return peer
