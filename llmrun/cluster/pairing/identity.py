"""This module makes a key with its self-signed certificate, and TLS contexts that trust only pinned certificates."""

import datetime
import functools
import hashlib
import os
import secrets
import ssl
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from llmrun.errors import Error

_CERTIFICATE_END = "-----END CERTIFICATE-----\n"


@dataclass(frozen=True)
class Identity:
    """A client's or a worker's own key and certificate. Only the owner of the file can read it."""

    path: Path  # PEM: the certificate, then the key
    certificate: str

    def as_client(self) -> ssl.SSLContext:
        """Returns a context that shows this certificate. As with `anonymous_client`, the caller checks the server's."""
        context = anonymous_client()
        self._load_key(context)
        return context

    def as_server(self, clients: Iterable[str]) -> ssl.SSLContext:
        """Returns a context that admits a client with one of these certificates, or with none.

        TLS would also admit a certificate that one of them has signed, so the caller must check `peer_fingerprint` too.
        """
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        context.verify_mode = ssl.CERT_OPTIONAL  # A client that comes to pair shows no certificate.
        context.num_tickets = 0  # No session is resumed, so each connection shows its certificate anew.
        self._load_key(context)
        for certificate in clients:
            context.load_verify_locations(cadata=certificate)
        return context

    def _load_key(self, context: ssl.SSLContext) -> None:
        try:
            context.load_cert_chain(self.path)
        except OSError:
            raise _damaged(self.path) from None


def anonymous_client() -> ssl.SSLContext:
    """Returns a context that accepts any server. The caller checks `peer_fingerprint` before it sends a byte."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    return context


def identity_in(folder: Path) -> Identity:
    """Returns the identity that is kept in that folder, and makes it at first use."""
    path = folder / "identity.pem"
    try:
        if not path.exists():
            folder.mkdir(0o700, parents=True, exist_ok=True)
            with FileLock(folder / "identity.lock", mode=0o600):
                _create(path)
        if os.name == "posix" and path.stat().st_mode & 0o077:  # Others can read it, as after a copy from a backup.
            path.chmod(0o600)
        certificate = path.read_text().partition(_CERTIFICATE_END)[0] + _CERTIFICATE_END
        fingerprint_of(certificate)  # This raises for a damaged one.
    except OSError as error:
        raise Error(f"Can't keep a key in {path}: {error.strerror}. Mend that, or set LLMRUN_HOME.") from None
    except ValueError:
        raise _damaged(path) from None
    return Identity(path, certificate)


@functools.lru_cache(256)
def fingerprint_of(certificate: str) -> str:
    """Returns a certificate's SHA-256. Raises ValueError unless the text is exactly one certificate, as PEM."""
    der = ssl.PEM_cert_to_DER_cert(certificate)
    if ssl.DER_cert_to_PEM_cert(der) != certificate:
        raise ValueError("not one certificate")
    try:
        anonymous_client().load_verify_locations(cadata=certificate)
    except ssl.SSLError:
        raise ValueError("not a certificate") from None
    return hashlib.sha256(der).hexdigest()


def peer_fingerprint(connection: ssl.SSLSocket) -> str:
    """Returns the SHA-256 of the peer's certificate, or an empty string if it showed none."""
    der = connection.getpeercert(binary_form=True)
    return hashlib.sha256(der).hexdigest() if der else ""


def _damaged(path: Path) -> Error:
    return Error(f"The key in {path} is damaged. Restore the file, or delete it and pair again.")


def _create(path: Path) -> None:
    """Writes a new key and certificate. The file appears whole or not at all."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    if path.exists():  # Another process made it while this one waited for the lock.
        return
    key = ec.generate_private_key(ec.SECP256R1())
    # OpenSSL looks certificates up by name, so each needs its own.
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, f"llmrun {secrets.token_hex(8)}")])
    builder = x509.CertificateBuilder(
        issuer_name=name,
        subject_name=name,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        # It is valid at any date, since a pin has no expiry, and a clock may be wrong.
        not_valid_before=datetime.datetime(1970, 1, 2),
        not_valid_after=datetime.datetime(9999, 12, 31),
    )
    builder = builder.add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
    certificate = builder.sign(key, hashes.SHA256())
    pem = serialization.Encoding.PEM
    unfinished = path.with_suffix(".tmp")
    unfinished.unlink(missing_ok=True)
    unfinished.touch(0o600)
    with unfinished.open("wb") as file:
        file.write(certificate.public_bytes(pem))
        file.write(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()))
        file.flush()
        os.fsync(file.fileno())
    unfinished.replace(path)
