"""This module stores the other sides of pairings: a client's workers, or a worker's clients."""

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
_MAX_STEM_CHARACTERS = 56  # leaves room for a number within the 63 characters of a name
_DEVICE_LIKE = re.compile(r"(?i)cpu|none|(rpc|cuda|rocm|vulkan|mtl|sycl|htp|cann|musa)\d+")

_log = logging.getLogger("llmrun")
_reported: set[Path] = set()  # the unreadable files that have been warned of


@dataclass(frozen=True)
class Peer:
    """A paired worker or client. The certificate identifies it, and the name is what users call it."""

    name: str
    certificate: str
    endpoints: tuple[str, ...] = ()  # where a worker has been, the latest first

    @property
    def fingerprint(self) -> str:
        return fingerprint_of(self.certificate)


class Peers:
    """Owns a folder with a file for each peer, which is named by its fingerprint.

    Nothing is cached, and changes take a file lock, so any thread or process may use the folder.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def all(self) -> list[Peer]:
        """Returns the peers in order of name. A file that can't be read is skipped, with one warning."""
        peers = [_read(path) for path in self._folder.glob("*.json")]
        return sorted(filter(None, peers), key=lambda peer: peer.name)

    def has(self, fingerprint: str) -> bool:
        return self._path(fingerprint).exists()

    def add(self, peer: Peer) -> Peer:
        """Stores a peer, and returns it as it is stored: with a number after its name, if another has that name."""
        with self._lock():
            taken = {each.name.casefold() for each in self.all() if each.certificate != peer.certificate}
            free_name = next(each for each in numbered(peer.name) if each.casefold() not in taken)
            peer = replace(peer, name=free_name)
            self._write(peer)
        return peer

    def update(self, peer: Peer) -> None:
        """Stores a peer's changes, if it is still paired."""
        with self._lock():
            if self.has(peer.fingerprint):  # It may have been unpaired since it was read.
                self._write(peer)

    def remove(self, peer: Peer) -> None:
        try:
            with self._lock():
                self._path(peer.fingerprint).unlink(missing_ok=True)
        except OSError as error:
            raise self._unwritable(error) from None

    def _lock(self) -> FileLock:
        path = self._folder / "lock"
        try:
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
            path.touch(0o600)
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
    """Returns the folder of this machine's key and pairings as a client."""
    return data_folder() / "cluster" / "client"


def paired_workers() -> Peers:
    """Returns the workers that this machine has paired with."""
    return Peers(client_folder() / "workers")


def checked_name(name: object) -> str:
    """Returns the name. Raises ArgumentError if it is unfit for flags, paths and terminals, or is like a device's."""
    if not isinstance(name, str) or not _NAME.fullmatch(name) or _DEVICE_LIKE.fullmatch(name):
        raise ArgumentError(
            f"{str(name)[:80]!r} can't name a machine. Use letters, digits and -_. such as attic, but no device's name."
        )
    return name


def machine_name() -> str:
    """Returns this machine's short host name, or a general name if `checked_name` refuses that."""
    try:
        return checked_name(socket.gethostname().partition(".")[0].lower())
    except ArgumentError:
        return "machine"


def numbered(name: str) -> Iterator[str]:
    """Yields the name, and then name-2, name-3 and so on without end."""
    yield name
    for number in count(2):
        yield f"{name[:_MAX_STEM_CHARACTERS]}-{number}"


def _read(path: Path) -> Peer | None:
    try:
        content = read_json(path, FORMAT_VERSION)
        peer = Peer(checked_name(content["name"]), content["certificate"], tuple(content["endpoints"]))
        for endpoint in peer.endpoints:
            split_endpoint(endpoint)  # This raises for a malformed one.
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
