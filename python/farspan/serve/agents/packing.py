"""Reasoning in an opaque field, which a client sends back as it got it."""

import base64

_MARK = b"farspan:"


def pack(reasoning: str) -> str:
    """It is encoded and not encrypted, since the client may as well read it."""
    return base64.b64encode(_MARK + reasoning.encode()).decode()


def unpack(packed: str) -> str | None:
    """None if `pack` did not write it."""
    try:
        raw = base64.b64decode(packed, validate=True)
        return raw.removeprefix(_MARK).decode() if raw.startswith(_MARK) else None
    except ValueError:
        return None
