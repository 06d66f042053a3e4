"""The token that every end must hold, and the certificate by which a listener is known."""

import base64
import hashlib
import hmac
import os
import re
import secrets
import ssl
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Literal

import platformdirs

from tilewright.errors import ArgumentError

VARIABLE = "TILEWRIGHT_TOKEN"
MIN_SECRET = 32  # characters
_JOIN_PREFIX = "tw1."
_JOIN = re.compile(r"tw1\.([\w-]{43})\.(.*)", re.ASCII | re.DOTALL)


@dataclass(frozen=True)
class Token:
    """A secret. A join token also has a `pin`: the fingerprint of its listener's certificate."""

    secret: str = field(repr=False)
    pin: str | None = None

    @classmethod
    def parse(cls, text: str, source: str = "the token") -> "Token":
        text = text.removeprefix("\N{BYTE ORDER MARK}").strip()
        join = _JOIN.fullmatch(text)
        token = cls(join[2], join[1]) if join else cls(text)
        if len(token.secret) < MIN_SECRET or (text.startswith(_JOIN_PREFIX) and not join):
            raise ArgumentError(
                f"{source} must be a secret of {MIN_SECRET} or more characters, or the whole of "
                "what `tilewright token` prints"
            )
        return token

    def reveal(self) -> str:
        return f"{_JOIN_PREFIX}{self.pin}.{self.secret}" if self.pin else self.secret

    def proof(self, role: Literal["dialler", "listener"], challenge: bytes, nonce: bytes) -> bytes:
        """What shows that an end holds the secret, to one peer and once."""
        return hmac.digest(os.fsencode(self.secret), role.encode() + challenge + nonce, "sha256")

    def is_in(self, text: str) -> bool:
        """Whether `text` is the secret, or a join token that has it."""
        with suppress(ArgumentError):
            return hmac.compare_digest(*(os.fsencode(t.secret) for t in (self, Token.parse(text))))
        return False


def token_path() -> Path:
    return platformdirs.user_config_path("tilewright") / "token"


def certificate_path() -> Path:
    return token_path().with_name("certificate.pem")


def load_token(given: str | None = None) -> Token:
    """The token that is given, else the environment's, else the user's own."""
    if given is not None:
        return Token.parse(given)
    if text := os.environ.get(VARIABLE):
        return Token.parse(text, VARIABLE)
    path = token_path()
    return Token.parse(_private_file(path, secrets.token_urlsafe), f"the token in {path}")


def join_token(token: Token) -> Token:
    """`token`, for a listener on this machine."""
    text = _private_file(certificate_path(), _new_certificate)
    try:
        return Token(
            token.secret, fingerprint(ssl.PEM_cert_to_DER_cert(text[text.index(ssl.PEM_HEADER) :]))
        )
    except ValueError as error:
        raise _damaged_certificate() from error


def fingerprint(certificate: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(certificate).digest()).decode().rstrip("=")


def listener_context() -> ssl.SSLContext:
    _private_file(certificate_path(), _new_certificate)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    try:
        context.load_cert_chain(certificate_path())
    except ssl.SSLError as error:
        raise _damaged_certificate() from error
    return context


def dialler_context() -> ssl.SSLContext:
    """No authority vouches for the listener: the dialler compares its certificate with the pin."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


def _damaged_certificate() -> ArgumentError:
    return ArgumentError(f"{certificate_path()} is damaged; delete it to get a new join token")


def _private_file(path: Path, make: Callable[[], str]) -> str:
    """The text of a file that only its owner reads. Of processes that race to make it, one wins."""
    try:
        if not path.exists():
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile("w", dir=path.parent) as file:
                file.write(make())
                file.flush()
                os.fsync(file.fileno())
                with suppress(FileExistsError):
                    os.link(file.name, path)
        if path.stat().st_mode & 0o077:
            raise ArgumentError(f"other users have access to {path}; run chmod 600 on it")
        return os.fsdecode(path.read_bytes())
    except OSError as error:
        raise ArgumentError(
            f"cannot use {path}: {error.strerror}. XDG_CONFIG_HOME chooses another folder"
        ) from error


def _new_certificate() -> str:
    """A key and its certificate. It is valid at any date, since boards often have no clock."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes
    from cryptography.hazmat.primitives.asymmetric import ec
    from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

    key = ec.generate_private_key(ec.SECP256R1())  # browsers take this curve
    name = x509.Name.from_rfc4514_string("CN=Tilewright")
    certificate = x509.CertificateBuilder(
        issuer_name=name,
        subject_name=name,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=datetime(1970, 1, 1),
        not_valid_after=datetime(9999, 12, 31),
    ).sign(key, hashes.SHA256())
    private = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    return (private + certificate.public_bytes(Encoding.PEM)).decode()
