"""Who may use the server: keys, and the checks that keep a web page on another site out."""

import contextlib
import ipaddress
import re
import secrets
import socket
from collections.abc import Sequence
from dataclasses import dataclass

from starlette.datastructures import Headers

from llmrun import ArgumentError
from llmrun.config.checks import brief
from llmrun.system.sockets import is_loopback

# Nobody else's name server answers for these, so no page can have them point at this machine.
_OWN_NAMES = ("localhost", "host.docker.internal", "host.containers.internal")
_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w.-]+?)\.?)(?::\d{1,5})?")


@dataclass(frozen=True)
class Access:
    keys: Sequence[str] = ()
    origins: Sequence[str] = ()  # besides the server's own; "*" is all
    hosts: Sequence[str] = ()

    def __post_init__(self) -> None:
        for origin in self.origins:
            if origin != "*" and not re.fullmatch(r"[a-z][a-z0-9+.-]*://[^/*\s]*", origin):
                raise ArgumentError(
                    f"--allow-origin can't use {brief(origin)}. Write it like https://app.example:3000, with no path."
                )
        for host in self.hosts:
            if host != "*" and not re.fullmatch(r"[\w.-]+", host):
                raise ArgumentError(f"--allow-host can't use {brief(host)}. Give a name alone, such as llm.example.")

    def has_key(self, headers: Headers) -> bool:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offers = (token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        return not self.keys or any(
            secrets.compare_digest(offer.encode("latin-1"), key.encode()) for offer in offers for key in self.keys
        )

    def refusal(self, headers: Headers, reached_at: str) -> str | None:
        """A page may have its own name resolve to 127.0.0.1, and only Host then tells its requests apart."""
        host, origin = headers.get("host"), headers.get("origin")
        if host is not None and is_loopback(reached_at) and not self._knows(host.lower()):
            return f"This server doesn't answer to the name {brief(host)}. To allow that, give it --allow-host."
        if origin is not None and origin.partition("://")[2] != host and not {origin, "*"}.intersection(self.origins):
            return f"A page from {brief(origin)} can't use this server. To allow that, give it --allow-origin."
        return None

    def _knows(self, host: str) -> bool:
        if "*" in self.hosts:
            return True
        if not (match := _HOST.fullmatch(host)):
            return False
        name, machine = match[1] or match[2], socket.gethostname().lower()
        with contextlib.suppress(ValueError):
            return bool(ipaddress.ip_address(name))
        return name in (*_OWN_NAMES, *self.hosts, machine, f"{machine}.local") or name.endswith(".localhost")
