"""Extracts the text of requests' files, and remembers it, since a chat sends its files again on each turn."""

import sys
import threading
import time
from collections import OrderedDict

from farspan._documents.extractor import Extractor, Reading
from farspan._documents.text import Unreadable
from farspan.serve.attachments import Attachments

MAX_EXTRACTIONS = 2  # at a time, each in a process
MAX_SECONDS = 120  # for the files of one request
MAX_REMEMBERED_BYTES = 128 * 2**20

_ENTRY_BYTES, _PAGE_BYTES = 1024, 40  # about, beside the text


class Extraction:
    """Any thread may call it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._remembered: OrderedDict[tuple[object, ...], Reading] = OrderedDict()  # the oldest use first
        self._bytes = 0
        self._running: set[Extractor] = set()

    def abort(self) -> None:
        for extractor in self._running.copy():
            extractor.abort()

    def recall(self, attachments: Attachments) -> None:
        """Fills in the files that have been read before, which takes no time."""
        for file in attachments.unread:
            if reading := self._find(file.key):
                attachments.fill(file, reading)

    def read(self, attachments: Attachments) -> None:
        """Each request has a process of its own, so no client's file meets what another's left behind."""
        deadline = time.monotonic() + MAX_SECONDS
        with Extractor() as extractor:
            self._running.add(extractor)
            try:
                for file in attachments.unread:
                    upload = file.upload
                    assert upload and upload.format
                    reading = self._find(file.key) or extractor.read(
                        upload.format,
                        upload.content,
                        upload.encoding,
                        max_bytes=attachments.max_bytes,
                        seconds=deadline - time.monotonic(),
                    )
                    self._remember(file.key, reading)
                    attachments.fill(file, reading)
            except Unreadable as error:
                raise attachments.refusal(file, error) from None
            finally:
                self._running.remove(extractor)

    def _find(self, key: tuple[object, ...]) -> Reading | None:
        with self._lock:
            if key in self._remembered:
                self._remembered.move_to_end(key)
            return self._remembered.get(key)

    def _remember(self, key: tuple[object, ...], reading: Reading) -> None:
        with self._lock:
            if key not in self._remembered:
                self._remembered[key] = reading
                self._bytes += _size(reading)
            while self._bytes > MAX_REMEMBERED_BYTES:
                self._bytes -= _size(self._remembered.popitem(last=False)[1])


def _size(reading: Reading) -> int:
    return _ENTRY_BYTES + sys.getsizeof(reading.document.text) + _PAGE_BYTES * len(reading.document.pages)
