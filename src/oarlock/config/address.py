"""Network addresses as people write them."""

import ipaddress
import re

from oarlock.config.tables import excerpt
from oarlock.errors import ConfigError

_HOST_NAME = re.compile(r"\w[\w.-]*")


def parse_host(text: str, source: str) -> str:
    """A host name or an IP address, without brackets. `source` says in errors where it came from."""
    host = text[1:-1] if text.startswith("[") and text.endswith("]") else text
    if not _HOST_NAME.fullmatch(host):
        try:
            ipaddress.IPv6Address(host)
        except ValueError:
            raise ConfigError(
                f"{source} needs a host name or an IP address, not {excerpt(repr(text))}"
            ) from None
    return host


def parse_port(text: str, source: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) <= 5 and 1 <= int(text) <= 65535):
        raise ConfigError(f"{source} needs a port from 1 to 65535, not {excerpt(repr(text))}")
    return int(text)


def parse_endpoint(text: str, source: str) -> tuple[str, int]:
    """Splits `host:port` or `tcp://host:port`."""
    scheme, has_scheme, rest = text.rpartition("://")
    if has_scheme and scheme.lower() != "tcp":
        raise ConfigError(
            f"{source} has the scheme {excerpt(scheme)}://; write tcp://host:port, or host:port"
        )
    host, has_port, port = rest.removesuffix("/").rpartition(":")
    if not has_port or rest.endswith("]"):
        raise ConfigError(f"{source} has no port; write host:port, such as {excerpt(rest)}:29400")
    if ":" in host and not host.startswith("["):
        raise ConfigError(f"{source} is ambiguous; write an IPv6 address in brackets, as in [::1]:29400")
    return parse_host(host, source), parse_port(port, source)


def parse_address(text: str, source: str) -> tuple[str, int | None]:
    """A host, which may be written as an endpoint."""
    host = re.sub("(?i)^tcp://", "", text)
    if "://" in host or re.fullmatch(r"(\[.*\]|[^:]*):[^:]*", host):
        return parse_endpoint(text, source)
    return parse_host(host, source), None


def join_endpoint(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
