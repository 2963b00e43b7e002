"""A hub on loopback, with one repository, that the real `huggingface_hub` talks to."""

import contextlib
import hashlib
import http.server
import json
import threading
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import HfFileSystem, constants


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests += 1
        commit = hashlib.sha1(repr(sorted(hub.files)).encode()).hexdigest()
        file = path.partition("/resolve/")[2].partition("/")[2]
        if hub.is_down:
            self._send(b"", status=404)
        elif file:
            if self.command == "GET":
                hub.served.append(file)
            digest = hashlib.sha256(hub.files[file]).hexdigest()
            self._send(hub.files[file], {"ETag": f'"{digest}"', "X-Repo-Commit": commit})
        elif "/tree/" in path:
            tree = [
                {"type": "file", "path": name, "size": len(one), "oid": "0"}
                for name, one in hub.files.items()
            ]
            self._send(json.dumps(tree).encode())
        else:
            siblings = [{"rfilename": name, "size": len(one)} for name, one in hub.files.items()]
            self._send(json.dumps({"id": "maker/model", "sha": commit, "siblings": siblings}).encode())

    do_HEAD = do_GET

    def _send(self, body, headers=(), status=200):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            with contextlib.suppress(ConnectionError):  # A client may want only the start.
                self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def mock_hub(cache):
    """Set its `files`, from names to bytes, or `is_down`. It counts `requests`, and lists those `served`."""
    with (
        http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as hub,
        pytest.MonkeyPatch.context() as patch,
    ):
        hub.files, hub.served, hub.requests, hub.is_down = {}, [], 0, False
        hub.url = f"http://127.0.0.1:{hub.server_port}"
        patch.setattr(constants, "ENDPOINT", hub.url)
        patch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        patch.setattr(constants, "HF_HUB_CACHE", str(cache))
        patch.setattr(constants, "HF_HUB_OFFLINE", False)
        patch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        HfFileSystem.clear_instance_cache()
        thread = threading.Thread(target=hub.serve_forever, args=[0.01])
        thread.start()
        try:
            yield hub
        finally:
            hub.shutdown()
            thread.join()
            HfFileSystem.clear_instance_cache()
