"""Where the gateway listens, and who may call it."""

import ipaddress
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

_MIN_KEY_LENGTH = 16


@dataclass(frozen=True)
class Address:
    ip: ipaddress.IPv4Address | ipaddress.IPv6Address
    port: int

    def __str__(self) -> str:
        return f"[{self.ip}]:{self.port}" if self.ip.version == 6 else f"{self.ip}:{self.port}"

    def to_call(self) -> "Address":
        """The address itself, unless it means all of this host's."""
        loopback = ipaddress.ip_address("::1" if self.ip.version == 6 else "127.0.0.1")
        return Address(loopback, self.port) if self.ip.is_unspecified else self


def resolve(host: str, port: int) -> Address:
    """Once, so that the address whose safety is judged is the one that is listened on."""
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise ValueError(f"--host {host!r} is not an address of this host: {error}") from None
    ips = (ipaddress.ip_address(each[4][0]) for each in found)
    return Address(min(ips, key=lambda ip: ip.version), port)


@contextmanager
def reserve(address: Address) -> Iterator[Address]:
    """Raises if the address cannot be listened on. Port 0 becomes one that can.

    Within the block the kernel picks that port for nobody else, but a server may ask for it.
    """
    family = socket.AF_INET6 if address.ip.version == 6 else socket.AF_INET
    with socket.socket(family) as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((str(address.ip), address.port))
        except OSError as error:
            raise OSError(f"cannot listen on {address}: {error.strerror}") from None
        yield Address(address.ip, probe.getsockname()[1])


def read_keys(path: Path) -> list[str]:
    """One on each line, except lines that start with #. An error never shows a key."""
    keys = []
    for number, line in enumerate(path.read_text("utf-8-sig", "replace").splitlines(), 1):
        key = line.strip()
        if not key or key.startswith("#") or key in keys:
            continue
        if len(key) < _MIN_KEY_LENGTH or not all("!" <= letter <= "~" for letter in key):
            raise ValueError(
                f"{path}, line {number}: an API key must be at least {_MIN_KEY_LENGTH} ASCII "
                "characters, with no spaces"
            )
        keys.append(key)
    if not keys:
        raise ValueError(f"{path} holds no API key")
    return keys
