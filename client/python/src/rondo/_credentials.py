"""How a client proves who it is, and checks who the server is."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import TypeAlias

import grpc

from rondo._wire import Metadata

FilePath: TypeAlias = str | PathLike[str]


@dataclass(frozen=True, kw_only=True)
class Credentials:
    """The default is plaintext, with no identity. Files are read once, when a client is made."""

    tls: bool = False
    """Any of the next three implies it."""
    ca_file: FilePath | None = None
    """PEM. Without it, the server's certificate is checked against gRPC's default roots."""
    certificate_file: FilePath | None = None
    """PEM. With `key_file`, for mutual TLS."""
    key_file: FilePath | None = None
    token: str | None = field(default=None, repr=False)
    """A bearer token. Without TLS it travels in the clear."""
    token_file: FilePath | None = None
    """Holds a token, which wins over `token`."""

    def __post_init__(self) -> None:
        if (self.certificate_file is None) != (self.key_file is None):
            raise ValueError("mutual TLS needs both a certificate and its key")


def open_channel(
    address: str, credentials: Credentials, options: Sequence[tuple[str, int]]
) -> grpc.Channel:
    if not credentials.tls and credentials.ca_file is None and credentials.key_file is None:
        return grpc.insecure_channel(address, options)
    transport = grpc.ssl_channel_credentials(
        root_certificates=_read_pem(credentials.ca_file, "CERTIFICATE"),
        private_key=_read_pem(credentials.key_file, "PRIVATE KEY"),
        certificate_chain=_read_pem(credentials.certificate_file, "CERTIFICATE"),
    )
    return grpc.secure_channel(address, transport, options)


def authorization(credentials: Credentials) -> Metadata:
    token = credentials.token
    if credentials.token_file is not None:
        token = Path(credentials.token_file).read_text("utf-8-sig", errors="replace")
    if token is None:
        return ()
    if not re.fullmatch(r"\s*[!-~]+\s*", token):
        raise ValueError("a token must be one word of printable ASCII")
    return (("authorization", f"Bearer {token.strip()}"),)


def _read_pem(path: FilePath | None, label: str) -> bytes | None:
    if path is None:
        return None
    pem = Path(path).read_bytes()
    # gRPC would report the wrong kind of file only as a channel that could not be made.
    if f"{label}-----".encode() not in pem:
        raise ValueError(f"{path} holds no PEM {label}")
    return pem
