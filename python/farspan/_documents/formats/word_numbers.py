"""Word's automatic numbers, such as a clause's "4.2(b)". A file holds only their rules (ECMA-376, 17.9)."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from lxml import etree

_LEVELS = 9
_MAX_SPELT = 3999  # Letters and Roman numerals grow with the number.
_ROMAN_DIGITS = ("m", "cm", "d", "cd", "c", "xc", "l", "xl", "x", "ix", "v", "iv", "i")
_ROMAN_WORTHS = (1000, 900, 500, 400, 100, 90, 50, 40, 10, 9, 5, 4, 1)

Element = etree._Element


@dataclass(frozen=True)
class _List:
    counter: str  # The lists of one abstract definition count on from each other.
    levels: dict[int, Element]
    restarts: dict[int, int]  # by the level: its number where this list first uses it


class Numbering:
    def __init__(self, numbering: Element | None, styles: Element | None) -> None:
        self._styles = _by_id(styles, "style", "styleId")
        self._abstracts = _by_id(numbering, "abstractNum", "abstractNumId")
        self._nums = _by_id(numbering, "num", "numId")

    def labels(self, root: Element) -> Iterator[tuple[Element, str | None]]:
        """Each numbered paragraph of a part, and its label. That is None if its rule is not known."""
        lists: dict[str, _List] = {}
        counters: dict[str, dict[int, int]] = {}
        for paragraph in list(root.iter("{*}p")):
            id, depth = self._place(paragraph)
            if id != "0" and not self._nums:
                yield paragraph, None
            if id not in self._nums or not _is_counted(paragraph):
                continue
            own = lists[id] = lists.get(id) or self._list(id)
            if depth not in own.levels:
                continue
            numbers = counters.setdefault(own.counter, {})
            _count(own, depth, numbers)
            if _value(own.levels[depth], "numFmt") != "bullet":
                yield paragraph, _label(own, depth, numbers)

    def _place(self, paragraph: Element) -> tuple[str, int]:
        """The list and the level. Each may come from the paragraph, its style, or that style's bases."""
        chain, name = [paragraph], _value(paragraph, "pPr/pStyle")
        while (style := self._styles.get(name)) is not None and style not in chain:
            chain.append(style)
            name = _value(style, "basedOn")
        id, depth = (
            next(filter(None, (_value(one, f"pPr/numPr/{tag}") for one in chain)), "0")
            for tag in ("numId", "ilvl")
        )
        return id, int(depth)

    def _list(self, id: str) -> _List:
        counter = _value(num := self._nums[id], "abstractNumId")
        style = self._styles.get(_value(self._abstracts.get(counter), "numStyleLink"))
        counter = _value(self._nums.get(_value(style, "pPr/numPr/numId")), "abstractNumId") or counter
        levels = {int(key): one for key, one in _by_id(self._abstracts.get(counter), "lvl", "ilvl").items()}
        restarts = {}
        for key, override in _by_id(num, "lvlOverride", "ilvl").items():
            if (level := override.find("{*}lvl")) is not None:
                levels[int(key)] = level
            if start := _value(override, "startOverride"):
                restarts[int(key)] = int(start)
        return _List(counter, levels, restarts)


def _is_counted(paragraph: Element) -> bool:
    """A text box is in the file twice, and mammoth reads the fallback."""
    is_removed = any(paragraph.find(_path(f"pPr/rPr/{tag}")) is not None for tag in ("del", "moveFrom"))
    return not is_removed and next(paragraph.iterancestors("{*}Choice"), None) is None


def _count(own: _List, depth: int, numbers: dict[int, int]) -> None:
    """A level that is skipped is taken to have had its first item."""
    for at in range(depth + 1):
        if at in own.restarts:
            numbers[at] = own.restarts.pop(at)
        elif at not in numbers:
            numbers[at] = int(_value(own.levels.get(at), "start") or 0)
        elif at == depth:
            numbers[at] += 1
    for at in range(depth + 1, _LEVELS):
        if depth < int(_value(own.levels.get(at), "lvlRestart") or at):
            numbers.pop(at, None)


def _label(own: _List, depth: int, numbers: dict[int, int]) -> str | None:
    is_legal = own.levels[depth].find("{*}isLgl") is not None
    pieces = re.split(r"%([1-9])", _value(own.levels[depth], "lvlText"))
    for index in range(1, len(pieces), 2):
        at = int(pieces[index]) - 1
        format = _value(own.levels.get(at), "numFmt") or "decimal"
        if is_legal and format != "decimalZero":
            format = "decimal"
        if at not in numbers or (spelt := _spell(numbers[at], format)) is None:
            return None
        pieces[index] = spelt
    return "".join(pieces)


def _spell(number: int, format: str) -> str | None:
    plain = {"decimal": str(number), "decimalZero": f"{number:02}", "none": ""}
    if format in plain or not 0 < number <= _MAX_SPELT:
        return plain.get(format)
    letters, roman = chr(ord("a") + (number - 1) % 26) * ((number - 1) // 26 + 1), ""
    for digits, worth in zip(_ROMAN_DIGITS, _ROMAN_WORTHS, strict=True):
        times, number = divmod(number, worth)
        roman += digits * times
    return {
        "lowerLetter": letters,
        "upperLetter": letters.upper(),
        "lowerRoman": roman,
        "upperRoman": roman.upper(),
    }.get(format)


def _by_id(parent: Element | None, tag: str, id: str) -> dict[str, Element]:
    return {} if parent is None else {_attribute(one, id): one for one in parent.iterfind(_path(tag))}


def _value(parent: Element | None, path: str) -> str:
    """It is empty if anything on the way is missing."""
    found = None if parent is None else parent.find(_path(path))
    return "" if found is None else _attribute(found, "val")


def _attribute(element: Element, name: str) -> str:
    return element.get(f"{{{etree.QName(element).namespace}}}{name}", "")


def _path(tags: str) -> str:
    """Strict files have another namespace than the usual ones."""
    return "/".join(f"{{*}}{tag}" for tag in tags.split("/"))
