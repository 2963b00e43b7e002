"""The page's files, and the headers that confine it."""

from importlib import resources
from pathlib import PurePath

from starlette.requests import Request
from starlette.responses import Response

_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
# The page reaches this server alone. With Trusted Types and no policy, no string can become markup.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",  # After an upgrade, old modules would otherwise meet new ones.
}


class PageFiles:
    """They hold nothing private, so they need no key. The page names them by relative URLs."""

    def __init__(self) -> None:
        self._files = {
            "/" if file.name == "index.html" else f"/page/{file.name}": (file.read_bytes(), media_type)
            for file in (resources.files("farspan.serve.page") / "static").iterdir()
            if (media_type := _MEDIA_TYPES.get(PurePath(file.name).suffix))
        }
        self.paths = self._files.keys()

    async def respond(self, request: Request) -> Response:
        body, media_type = self._files[request.scope["path"]]
        return Response(body, headers=_HEADERS, media_type=media_type)
