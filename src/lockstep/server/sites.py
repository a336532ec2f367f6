"""Host names and origins: which are the server's own, and which the operator has admitted."""

import ipaddress
import re
import socket
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

from lockstep.protocol.errors import SettingsError

_AUTHORITY = re.compile(r"(?:\[(?P<ipv6>[0-9a-f:.]+)\]|(?P<name>[\w.-]+?)\.?)(?::(?P<port>[0-9]{1,5}))?")
_HOST_PATTERN = re.compile(r"[a-z0-9_.*-]+")
_ORIGIN_PATTERN = re.compile(r"\*|[a-z][a-z0-9+.-]*://([a-z0-9_.*+-]+|\[[0-9a-f:.]+\])(:([0-9]+|\*))?")
_DEFAULT_PORTS = {"http": 80, "https": 443}
_LOOPBACK_SPELLINGS = ("localhost", "127.0.0.1", "::1")

# Nobody can register these names, so nobody can point them at this machine.
LOCAL_NAMES = ("localhost", "*.localhost", "host.docker.internal", "host.containers.internal")


@dataclass(frozen=True)
class Authority:
    """A `Host` header, or the part of an origin after its scheme."""

    name: str
    port: int | None

    @classmethod
    def parse(cls, text: str) -> Self | None:
        match = _AUTHORITY.fullmatch(text.lower())
        if match is None:
            return None
        return cls(match["ipv6"] or match["name"], int(match["port"]) if match["port"] else None)

    @property
    def is_address(self) -> bool:
        try:
            ipaddress.ip_address(self.name)
        except ValueError:
            return False
        return True


class Patterns:
    """Names or origins, in which `*` stands for any text."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self.regex = "|".join(re.escape(pattern).replace(r"\*", ".*") for pattern in patterns)

    def __contains__(self, text: str) -> bool:
        return bool(self.regex and re.fullmatch(self.regex, text))


def is_origin_of(origin: str, host: str) -> bool:
    """Whether a page at `origin` came from `host`. The scheme may be either, since a proxy may add TLS."""
    scheme, _, rest = origin.lower().partition("://")
    page = Authority.parse(rest)
    server = Authority.parse(host)
    if scheme not in _DEFAULT_PORTS or page is None or server is None:
        return False
    is_same_name = page.name == server.name or {page.name, server.name}.issubset(_LOOPBACK_SPELLINGS)
    default_port = _DEFAULT_PORTS[scheme]
    return is_same_name and (page.port or default_port) == (server.port or default_port)


def is_loopback(host: str) -> bool:
    """Whether a server that listens on `host` can be reached only from its own machine."""
    if not host:  # Every interface.
        return False
    address = host if ":" in host else socket.gethostbyname(host)
    return ipaddress.ip_address(address).is_loopback


def read_origins(values: Sequence[str]) -> list[str]:
    """The values of `--cors-origins`, spelt as browsers spell them."""
    origins = []
    for value in _split(values):
        origin = value.removesuffix("/")
        if origin == "null":
            raise SettingsError("--cors-origins: any site can send the origin null; to admit every site, give '*'")
        if not _ORIGIN_PATTERN.fullmatch(origin):
            raise SettingsError(f"--cors-origins takes origins such as https://chat.example.com:8443, not {value!r}")
        scheme, _, _ = origin.partition("://")
        if scheme in _DEFAULT_PORTS:
            origin = origin.removesuffix(f":{_DEFAULT_PORTS[scheme]}")
        origins.append(origin)
    return origins


def read_hosts(values: Sequence[str]) -> list[str]:
    """The values of `--allowed-hosts`."""
    names = _split(values)
    for name in names:
        if not _HOST_PATTERN.fullmatch(name):
            raise SettingsError(f"--allowed-hosts takes names without a scheme or a port, not {name!r}")
    return [name.removesuffix(".") for name in names]


def _split(values: Sequence[str]) -> list[str]:
    return [part.strip().lower() for value in values for part in value.split(",")]
