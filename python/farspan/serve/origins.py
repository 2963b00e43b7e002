"""Keeps web pages out, unless they are allowed.

A page can send a POST to any address without asking first, and the browser then adds `Origin`. A page whose
own name has been pointed at this machine can read the answers too, and its name is then in `Host`.
"""

import ipaddress
from collections.abc import Sequence

from starlette.requests import Request

from farspan.serve.errors import ApiError


class Origins:
    """Loopback names and the address that a request came in on are always allowed. `*` allows any."""

    def __init__(self, origins: Sequence[str], hosts: Sequence[str]) -> None:
        self.origins = [origin.lower().rstrip("/") for origin in origins]
        # A proxy may serve an allowed page and this server under one name.
        pages = [origin.partition("://")[2] for origin in self.origins if "://" in origin]
        self._hosts = {_name_of(host) for host in (*hosts, *pages)}

    def refusal(self, request: Request) -> ApiError | None:
        host, (own_address, _) = request.headers.get("host", ""), request.scope["server"]
        name = _name_of(host)
        is_own = name == own_address or _is_loopback(name)
        if host and not is_own and self._hosts.isdisjoint(("*", name)):
            message = f"the host {name[:200]!r} is not allowed; start the server with --allowed-hosts"
            return ApiError(403, message, code="host_not_allowed")
        origin = request.headers.get("origin")
        site, mode = (request.headers.get(f"sec-fetch-{name}") for name in ("site", "mode"))
        if origin is None and site == "cross-site" and mode != "navigate":
            origin = "null"  # A page that loads this as an image or a script does not name itself.
        allowed = {*self.origins, *([f"http://{host.lower()}"] if is_own else [])}
        if origin is not None and allowed.isdisjoint(("*", origin.lower())):
            message = f"the origin {origin[:200]!r} is not allowed; start the server with --allowed-origins"
            return ApiError(403, message, code="origin_not_allowed")
        return None


def _name_of(host: str) -> str:
    """The host without its port, and without the brackets of an IPv6 address."""
    name, _, port = host.rpartition(":")
    has_port = port.isdigit() and (":" not in name or name.endswith("]"))
    return (name if has_port else host).strip("[]").rstrip(".").lower()


def _is_loopback(name: str) -> bool:
    try:
        address = ipaddress.ip_address(name)
    except ValueError:
        return name == "localhost" or name.endswith(".localhost")
    return address.is_loopback or address.is_unspecified
