"""What one worker keeps on disk: its key, its clients, and the code that is open. One process runs it at a time."""

import contextlib
import hashlib
import secrets
import threading
import time
from collections.abc import Iterator
from typing import Self

from filelock import FileLock, Timeout

from llmrun.cluster.pairing.code import PIN_BYTES, SECRET_BYTES, Code
from llmrun.cluster.pairing.discovery import own_addresses
from llmrun.cluster.pairing.identity import fingerprint_of, identity_in
from llmrun.cluster.pairing.peers import FORMAT_VERSION, Peers, checked_name, machine_name, numbered
from llmrun.errors import Error
from llmrun.system.paths import cache_folder, data_folder
from llmrun.system.stored_json import read_json, write_json

CODE_LIFE_S = 600


class WorkerState:
    def __init__(self, name: str) -> None:
        self.name = name
        folder = data_folder() / "cluster" / "workers" / name.lower()
        self.cache_folder = cache_folder() / "weights" / name.lower()
        self.identity, self.clients = identity_in(folder), Peers(folder / "clients")
        self.pin = fingerprint_of(self.identity.certificate)[: 2 * PIN_BYTES]
        self._running = FileLock(folder / "running.lock", timeout=0, mode=0o600)
        self._invitation, self._redeeming = folder / "invitation.json", threading.Lock()
        self._listening = folder / "listening.json"

    @classmethod
    def all(cls) -> list[Self]:
        return [cls(path.parent.name) for path in sorted(data_folder().glob("cluster/workers/*/identity.pem"))]

    @classmethod
    @contextlib.contextmanager
    def claimed(cls, name: str | None) -> Iterator[Self]:
        """With no name it is the machine's, and a second worker's has a number."""
        for each in numbered(machine_name()) if name is None else [checked_name(name)]:
            station = cls(each)
            try:
                station._running.acquire(timeout=0.2)  # `is_running` holds it for a moment
            except Timeout:
                continue
            try:
                yield station
            finally:
                station._running.release()
            return
        raise Error(f"A worker named {name} is running on this machine already. Stop it, or give another --name.")

    @property
    def is_running(self) -> bool:
        with contextlib.suppress(Timeout), self._running:
            return False
        return True

    @property
    def bound(self) -> tuple[str, int] | None:
        """Where it listens, or last did."""
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            content = read_json(self._listening, FORMAT_VERSION)
            return str(content["ip"]), int(content["port"])
        return None

    def invite(self, bound: tuple[str, int]) -> Code:
        """The code before it stops working."""
        secret, (ip, port) = secrets.token_hex(SECRET_BYTES), bound
        try:
            write_json(self._listening, FORMAT_VERSION, {"ip": ip, "port": port})
            write_json(self._invitation, FORMAT_VERSION, {"hash": _hash(secret), "made": time.time()}, private=True)
        except OSError as error:
            raise Error(f"Can't write {self._invitation}: {error.strerror}. Mend that, or set LLMRUN_HOME.") from None
        return Code(self.pin, secret, tuple(f"{each}:{port}" for each in own_addresses(ip)))

    def redeem(self, secret: str) -> bool:
        with self._redeeming, contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            invitation = read_json(self._invitation, FORMAT_VERSION)
            is_fresh = abs(time.time() - invitation["made"]) < CODE_LIFE_S
            if secrets.compare_digest(invitation["hash"], _hash(secret)) and is_fresh:
                self._invitation.unlink()
                return True
        return False


def _hash(secret: str) -> str:
    return hashlib.sha256(secret.encode()).hexdigest()
