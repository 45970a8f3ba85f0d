"""A key with its self-signed certificate, and TLS that trusts nothing but pinned ones."""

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

_END = "-----END CERTIFICATE-----\n"


@dataclass(frozen=True)
class Identity:
    path: Path  # PEM: the certificate, then the key
    certificate: str

    def as_client(self) -> ssl.SSLContext:
        context = anonymous_client()
        self._present(context)
        return context

    def as_server(self, clients: Iterable[str]) -> ssl.SSLContext:
        """A peer shows one of these certificates, or none. Check its fingerprint too: they could have signed it."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.minimum_version, context.verify_mode, context.num_tickets = ssl.TLSVersion.TLSv1_3, ssl.CERT_OPTIONAL, 0
        self._present(context)
        for certificate in clients:
            context.load_verify_locations(cadata=certificate)
        return context

    def _present(self, context: ssl.SSLContext) -> None:
        try:
            context.load_cert_chain(self.path)
        except OSError:
            raise _damaged(self.path) from None


def anonymous_client() -> ssl.SSLContext:
    """It accepts any server. The caller checks the fingerprint before it sends a byte."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version, context.check_hostname, context.verify_mode = ssl.TLSVersion.TLSv1_3, False, ssl.CERT_NONE
    return context


def identity_in(folder: Path) -> Identity:
    """Made at first use."""
    path = folder / "identity.pem"
    try:
        if not path.exists():
            folder.mkdir(0o700, parents=True, exist_ok=True)
            with FileLock(folder / "identity.lock", mode=0o600):
                _create(path)
        if os.name == "posix" and path.stat().st_mode & 0o077:  # as after a copy from a backup
            path.chmod(0o600)
        certificate = path.read_text().partition(_END)[0] + _END
        fingerprint_of(certificate)
    except OSError as error:
        raise Error(f"Can't keep a key in {path}: {error.strerror}. Mend that, or set LLMRUN_HOME.") from None
    except ValueError:
        raise _damaged(path) from None
    return Identity(path, certificate)


@functools.lru_cache(256)
def fingerprint_of(certificate: str) -> str:
    """Raises ValueError unless it is exactly one certificate, as PEM."""
    if ssl.DER_cert_to_PEM_cert(der := ssl.PEM_cert_to_DER_cert(certificate)) != certificate:
        raise ValueError("not one certificate")
    try:
        anonymous_client().load_verify_locations(cadata=certificate)
    except ssl.SSLError:
        raise ValueError("not a certificate") from None
    return hashlib.sha256(der).hexdigest()


def peer_fingerprint(connection: ssl.SSLSocket) -> str:
    """Empty for a peer that showed no certificate."""
    der = connection.getpeercert(binary_form=True)
    return hashlib.sha256(der).hexdigest() if der else ""


def _damaged(path: Path) -> Error:
    return Error(f"The key in {path} is damaged. Restore the file, or delete it and pair again.")


def _create(path: Path) -> None:
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    if path.exists():
        return
    key = ec.generate_private_key(ec.SECP256R1())
    # OpenSSL looks certificates up by name, so each needs its own. A pin has no expiry, and a clock may be wrong.
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, f"llmrun {secrets.token_hex(8)}")])
    span = datetime.datetime(1970, 1, 2), datetime.datetime(9999, 12, 31)
    builder = x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number(), *span)
    certificate = builder.add_extension(x509.BasicConstraints(False, None), True).sign(key, hashes.SHA256())
    pem, unfinished = serialization.Encoding.PEM, path.with_suffix(".tmp")
    unfinished.unlink(missing_ok=True)
    unfinished.touch(0o600)
    with unfinished.open("wb") as file:
        file.write(certificate.public_bytes(pem))
        file.write(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()))
        file.flush()
        os.fsync(file.fileno())
    unfinished.replace(path)
