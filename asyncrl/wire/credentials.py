"""Tokens and certificates: where each comes from, and the TLS contexts that are made of them."""

import datetime
import hashlib
import os
import secrets
import ssl
from dataclasses import dataclass, field
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from asyncrl.errors import UsageError
from asyncrl.files import replace_file

TOKEN_VARIABLE = "ASYNCRL_TOKEN"
_SHORTEST_TOKEN = 16
_LIFETIME = datetime.timedelta(days=3650)


@dataclass(frozen=True)
class Credentials:
    """What one end of a connection proves itself with: a token, and TLS.

    With no `context`, there is no TLS. A server's `fingerprint` is that of its certificate.
    """

    token: str = field(repr=False)
    context: ssl.SSLContext | None = None
    fingerprint: bytes = b""
    takes_plain_token: bool = False
    """Whether a caller may just send the token, which is safe only on loopback."""


def given_token() -> str | None:
    """Return the token in the environment variable, if that is set."""
    return os.environ.get(TOKEN_VARIABLE, "").strip() or None


def server_token(path: Path) -> str:
    """Return the environment's token, or else the one in `path`, or else a new one, kept there."""
    if (token := given_token()) is None:
        if not path.exists():
            replace_file(path, f"{secrets.token_hex(32)}\n".encode(), private=True)
        token = path.read_text("utf-8-sig", "replace").strip()
    if len(token) < _SHORTEST_TOKEN:
        raise UsageError(
            f"the token in {TOKEN_VARIABLE if given_token() else path} has under {_SHORTEST_TOKEN} "
            "characters, so it could be guessed. Make one with `openssl rand -hex 32`."
        )
    return token


def own_certificate(path: Path) -> Path:
    """Return `path`, having put a new key and a self-signed certificate there if it has none."""
    if not path.exists():
        key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
        name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "asyncrl")])
        certificate = x509.CertificateBuilder(
            name, name, key.public_key(), x509.random_serial_number(), now, now + _LIFETIME
        ).sign(key, hashes.SHA256())
        pem = serialization.Encoding.PEM
        secret = key.private_bytes(
            pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )
        replace_file(path, certificate.public_bytes(pem) + secret, private=True)
    return path


def server_credentials(token: str, certificate: Path, key: Path | None = None) -> Credentials:
    """Return a server's credentials, for TLS with that certificate.

    Both files are PEM. With no `key`, that is in the certificate's file.
    """
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version, context.num_tickets = ssl.TLSVersion.TLSv1_3, 0
    try:
        # Without a password, OpenSSL would ask at the terminal for that of a locked key.
        context.load_cert_chain(certificate.expanduser(), key and key.expanduser(), password="")
        own = x509.load_pem_x509_certificate(certificate.expanduser().read_bytes())
    except (OSError, ValueError) as error:
        raise UsageError(
            f"can't use the certificate {certificate} with the key in {key or 'the same file'}: "
            f"{error}. Give a certificate and its own key, as PEM, with no password."
        ) from None
    return Credentials(token, context, fingerprint(own.public_bytes(serialization.Encoding.DER)))


def client_credentials(token: str, *, tls: bool, authority: Path | None = None) -> Credentials:
    """Return a caller's credentials.

    The token vouches for the server's certificate. An `authority` must then do so too.
    """
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    if authority is None:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    else:
        try:
            context.load_verify_locations(authority.expanduser())
        except OSError as error:
            raise UsageError(f"can't use {authority}: {error}. Give a PEM certificate.") from None
    return Credentials(token, context if tls else None)


def fingerprint(der: bytes) -> bytes:
    """Return the SHA-256 hash of a certificate in DER form."""
    return hashlib.sha256(der).digest()
