"""This module keeps a worker's state on disk: its key, its clients, its address, and the pairing code that is open."""

import contextlib
import hashlib
import secrets
import threading
import time
from collections.abc import Iterator
from typing import Self

from filelock import FileLock, Timeout

from llmrun.cluster.pairing.code import PIN_DIGITS, SECRET_BYTES, Code
from llmrun.cluster.pairing.discovery import own_addresses
from llmrun.cluster.pairing.identity import fingerprint_of, identity_in
from llmrun.cluster.pairing.peers import FORMAT_VERSION, Peer, Peers, checked_name, machine_name, numbered
from llmrun.errors import Error
from llmrun.system.paths import cache_folder, data_folder
from llmrun.system.stored_json import read_json, write_json

CODE_LIFE_S = 600


class WorkerState:
    """Gives access to the files of the worker of one name, and makes its key at first use.

    Only the process that has `claimed` it runs the worker. Others, such as `llmrun pair` and `llmrun unpair`, change
    the same files meanwhile, so the clients and the code are read from disk each time. Any thread may call it.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        folder = data_folder() / "cluster" / "workers" / name.lower()
        self.cache_folder = cache_folder() / "weights" / name.lower()
        self.identity = identity_in(folder)
        self.clients = Peers(folder / "clients")
        self.owner = Peer("its owner", self.identity.certificate)  # Only that user can read the worker's own key.
        self.pin = fingerprint_of(self.identity.certificate)[:PIN_DIGITS]
        self._running_lock = FileLock(folder / "running.lock", timeout=0, mode=0o600)
        self._redeem_lock = threading.Lock()
        self._invitation_path = folder / "invitation.json"
        self._listening_path = folder / "listening.json"

    @classmethod
    def all(cls) -> list[Self]:
        """Returns the state of every worker that has run on this machine."""
        return [cls(path.parent.name) for path in sorted(data_folder().glob("cluster/workers/*/identity.pem"))]

    @classmethod
    @contextlib.contextmanager
    def claimed(cls, name: str | None) -> Iterator[Self]:
        """Yields the state, locked against a second process. Raises if a worker of that name is running.

        With no name, the worker takes the machine's, with a number after it if that one is running.
        """
        candidates = numbered(machine_name()) if name is None else [checked_name(name)]
        for candidate in candidates:
            state = cls(candidate)
            try:
                state._running_lock.acquire(timeout=0.2)  # `is_running` holds it for a moment.
            except Timeout:
                continue
            try:
                yield state
            finally:
                state._running_lock.release()
            return
        raise Error(f"A worker named {name} is running on this machine already. Stop it, or give another --name.")

    @property
    def is_running(self) -> bool:
        """True if a process has claimed this worker."""
        with contextlib.suppress(Timeout), self._running_lock:
            return False
        return True

    @property
    def bound(self) -> tuple[str, int] | None:
        """Returns the address and port where the worker listens or last listened, or None if it never has."""
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            content = read_json(self._listening_path, FORMAT_VERSION)
            return str(content["ip"]), int(content["port"])
        return None

    def invite(self, bound: tuple[str, int]) -> Code:
        """Returns a new pairing code, and stores the hash of its secret. The code before it stops working."""
        ip, port = bound
        secret = secrets.token_hex(SECRET_BYTES)
        invitation = {"hash": _hash(secret), "made": time.time()}
        try:
            write_json(self._listening_path, FORMAT_VERSION, {"ip": ip, "port": port})
            write_json(self._invitation_path, FORMAT_VERSION, invitation, private=True)
        except OSError as error:
            raise Error(
                f"Can't write {self._invitation_path}: {error.strerror}. Mend that, or set LLMRUN_HOME."
            ) from None
        return Code(self.pin, secret, tuple(f"{each}:{port}" for each in own_addresses(ip)))

    def redeem(self, secret: str) -> bool:
        """Returns True if the secret is that of the open code and has not expired, and then uses the code up."""
        with self._redeem_lock, contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            invitation = read_json(self._invitation_path, FORMAT_VERSION)
            is_fresh = abs(time.time() - invitation["made"]) < CODE_LIFE_S
            if secrets.compare_digest(invitation["hash"], _hash(secret)) and is_fresh:
                self._invitation_path.unlink()
                return True
        return False


def _hash(secret: str) -> str:
    return hashlib.sha256(secret.encode()).hexdigest()
