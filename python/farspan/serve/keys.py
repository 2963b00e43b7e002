"""API keys, and how they keep clients' prefixes apart."""

import hashlib
import hmac
from collections.abc import Mapping, Sequence

from farspan.serve.errors import ApiError


class Keys:
    def __init__(self, keys: Sequence[str]) -> None:
        ids = {key.encode(): id_of_key(key) for key in keys}
        self.sole_id = next(iter(ids.values())) if len(ids) == 1 else ""
        self._ids = dict.fromkeys(ids, "") if self.sole_id else ids

    def identify(self, headers: Mapping[str, str]) -> str:
        """The id of a request's key, which is the same after a restart. It raises a 401.

        A server with at most one key has one tenant, whose id is empty.
        """
        if not self._ids:
            return ""
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        for given in (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")):
            for key, key_id in self._ids.items():
                if hmac.compare_digest(given.strip().encode("latin-1"), key):
                    return key_id
        message = (
            "the API key is missing or wrong; send it as 'Authorization: Bearer KEY' or 'x-api-key: KEY'"
        )
        raise ApiError(401, message, code="invalid_api_key")


def id_of_key(key: str) -> str:
    return hmac.new(key.encode(), b"farspan key id", hashlib.sha256).hexdigest()


def salt_of_key(key: str) -> str:
    """That of the documents which are stored for a key."""
    return engine_salt(id_of_key(key), "")


def engine_salt(key_id: str, cache_salt: str) -> str:
    """A client chooses only the message of the HMAC, so it cannot reach another key's prefixes."""
    if not (key_id or cache_salt):
        return ""
    return hmac.new(key_id.encode(), cache_salt.encode(), hashlib.sha256).hexdigest()
