"""Decides who may use the server, by API key and by the checks that keep other sites' web pages out."""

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
_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w.-]+?)\.?)(?::\d{1,5})?")  # an IPv6 address or a name, and a port


@dataclass(frozen=True)
class Access:
    """Holds the checked values of --api-key, --allow-origin and --allow-host. Any thread may use it."""

    keys: Sequence[str] = ()
    origins: Sequence[str] = ()  # besides the server's own; "*" is all
    hosts: Sequence[str] = ()  # besides this machine's own names; "*" is all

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
        """Returns whether the request has one of the keys, as OpenAI or Anthropic sends it, or needs none."""
        if not self.keys:
            return True
        scheme, _, token = headers.get("authorization", "").partition(" ")
        bearer = token.strip() if scheme.lower() == "bearer" else ""
        # Starlette decodes a header as Latin-1, so this gives back the bytes that the client sent.
        offers = [each.encode("latin-1") for each in (bearer, headers.get("x-api-key", ""))]
        return any(secrets.compare_digest(offer, key.encode()) for offer in offers for key in self.keys)

    def cross_site_refusal(self, headers: Headers, local_address: str) -> str | None:
        """Returns why the request may come from another site's page, or None if it is allowed.

        A page can have its own name resolve to 127.0.0.1 (DNS rebinding), and only Host then tells its requests apart.
        `local_address` is the address at which the request reached this machine.
        """
        host = headers.get("host")
        origin = headers.get("origin")
        if host is not None and is_loopback(local_address) and not self._allows_host(host.lower()):
            return f"This server doesn't answer to the name {brief(host)}. To allow that, give it --allow-host."
        if origin is not None and not self._allows_origin(origin, host):
            return f"A page from {brief(origin)} can't use this server. To allow that, give it --allow-origin."
        return None

    def _allows_origin(self, origin: str, host: str | None) -> bool:
        is_own_page = origin.partition("://")[2] == host
        return is_own_page or origin in self.origins or "*" in self.origins

    def _allows_host(self, host: str) -> bool:
        if "*" in self.hosts:
            return True
        match = _HOST.fullmatch(host)
        if not match:
            return False
        name = match[1] or match[2]
        with contextlib.suppress(ValueError):
            ipaddress.ip_address(name)
            return True  # an address can't be rebound
        machine = socket.gethostname().lower()
        return name in (*_OWN_NAMES, *self.hosts, machine, f"{machine}.local") or name.endswith(".localhost")
