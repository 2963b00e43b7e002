"""The calls of a reply, in the pieces that a client is sent."""

from dataclasses import dataclass

from farspan._text.tools.json_values import escape
from farspan._text.tools.source import Source


@dataclass(frozen=True)
class CallPiece:
    index: int  # of the call within its reply
    name: str | None  # in a call's first piece only
    arguments: str  # a fragment of the arguments' JSON


class CallWriter:
    """Writes one call after another. A call's arguments are held until it has a name.

    From then on each write settles the source, so what is unsettled is what no piece accounts for.
    """

    def __init__(self, source: Source) -> None:
        self._source = source
        self._ready: list[tuple[int, str | None, list[str]]] = []
        self._fragments: list[str] = []  # Those of a named call are also the last of `_ready`, if any.
        self._has_members = False
        self.count = 0  # calls that have a name
        self.is_named = False  # of the current call

    def begin(self) -> None:
        self._fragments, self._has_members, self.is_named = [], False, False

    def name(self, name: str) -> None:
        self._ready.append((self.count, name, self._fragments))
        self.count += 1
        self.is_named = True
        self._source.settle()

    def key(self, key: str) -> None:
        self.members(f'"{escape(key)}": ')

    def members(self, text: str) -> None:
        self.write((", " if self._has_members else "{") + text)
        self._has_members = True

    def write(self, fragment: str) -> None:
        if self.is_named:
            self._source.settle()
            if not self._ready:
                self._fragments = []
                self._ready.append((self.count - 1, None, self._fragments))
        self._fragments.append(fragment)

    def end(self) -> None:
        self.write("}" if self._has_members else "{}")

    def take_pieces(self) -> list[CallPiece]:
        ready, self._ready = self._ready, []
        pieces = [CallPiece(index, name, "".join(fragments)) for index, name, fragments in ready]
        return [piece for piece in pieces if piece.name or piece.arguments]
