"""Keeps web pages out, unless they are allowed.

A page can send a POST to any address without asking first, and the browser then adds `Origin`. A page whose
own name has been pointed at this machine can read the answers too, and its name is then in `Host`.
"""

import ipaddress
from collections.abc import Container, Sequence

from starlette.requests import Request

from farspan.serve.errors import ApiError


class Origins:
    """Loopback names and the address that a request came in on are always allowed. `*` allows any.

    `public_paths` are served whatever the origin, so that the server's own page can load and show a refusal.
    """

    def __init__(
        self, origins: Sequence[str], hosts: Sequence[str], *, has_keys: bool, public_paths: Container[str]
    ) -> None:
        self.origins = [origin.lower().rstrip("/") for origin in origins]
        # A proxy may serve an allowed page and this server under one name.
        pages = [origin.partition("://")[2] for origin in self.origins if "://" in origin]
        self._hosts = {_name_of(host) for host in (*hosts, *pages)}
        self._named_hosts = {_name_of(host) for host in hosts} - {"*"}
        self._has_keys, self._public_paths = has_keys, public_paths

    def refusal(self, request: Request) -> ApiError | None:
        host, (own_address, _) = request.headers.get("host", ""), request.scope["server"]
        name = _name_of(host)
        is_own = name == own_address or _is_loopback(name)
        if host and not is_own and self._hosts.isdisjoint(("*", name)):
            message = f"the host {name[:200]!r} is not allowed; start the server with --allowed-hosts"
            return ApiError(403, message, code="host_not_allowed")
        if request.scope["path"] in self._public_paths:
            return None
        origin = request.headers.get("origin")
        site, mode = (request.headers.get(f"sec-fetch-{name}") for name in ("site", "mode"))
        if origin is None and site == "cross-site" and mode != "navigate":
            origin = "null"  # A page that loads this as an image or a script does not name itself.
        if origin is None or origin.lower() in self.origins or "*" in self.origins:
            return None
        # Behind a proxy with TLS, only the browser can tell that the page and the request have one origin.
        is_same_origin = origin.lower() == f"http://{host.lower()}" or site == "same-origin"
        # Anyone can point a name that only `*` allows at this machine, but their page then has no key.
        is_trusted = is_own or name in self._named_hosts or _is_address(name) or self._has_keys
        if is_same_origin and is_trusted:
            return None
        message = f"the origin {origin[:200]!r} is not allowed; start the server with --allowed-origins"
        return ApiError(403, message, code="origin_not_allowed")


def _name_of(host: str) -> str:
    """The host without its port, and without the brackets of an IPv6 address."""
    name, _, port = host.rpartition(":")
    has_port = port.isdigit() and (":" not in name or name.endswith("]"))
    return (name if has_port else host).strip("[]").rstrip(".").lower()


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


def _is_loopback(name: str) -> bool:
    if not _is_address(name):
        return name == "localhost" or name.endswith(".localhost")
    address = ipaddress.ip_address(name)
    return address.is_loopback or address.is_unspecified
