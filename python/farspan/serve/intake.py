"""From an upload to a handler that is ready, within one budget of memory for all requests."""

import asyncio
import bisect
import contextlib
import functools
import json
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

from starlette.requests import Request

from farspan.serve.attachments import Attachments
from farspan.serve.call import MAX_CHOICES, Call
from farspan.serve.errors import ApiError
from farspan.serve.extraction import MAX_EXTRACTIONS, Extraction
from farspan.serve.fields import Fields
from farspan.serve.handler import Handler
from farspan.serve.json_text import load_json
from farspan.serve.model import ServedModel
from farspan.serve.stored import key_id_for

T = TypeVar("T")

SMALL_BYTES = 2**16  # such a request always has room
MIN_UNICODE_LIMIT = 16 * 2**20
MAX_COMPILES = 32  # in each class of sizes. Each has a thread, so that a slow grammar delays no other.

# Each class of sizes has one thread. So a small request never waits for a large one, and the copies that
# parsing makes exist for one large request at a time.
_SIZE_CLASSES = (SMALL_BYTES, 2**20)
_PARSED_BYTES, _MAX_PARSED_BYTES = 8, 2**24  # about, for each byte of a schema and for all of one
_READS_PER_TURN = 8  # This keeps a turn of the event loop short, however many large bodies are coming.


class Reservation:
    """The bytes that one request holds: first its body, and then its prompts."""

    size = 0


@dataclass(frozen=True)
class _WithFiles:
    """A request that is parsed, and whose handler waits for its files."""

    fields: Fields
    attachments: Attachments


class Intake:
    def __init__(
        self, model: ServedModel, max_body: int, budget: int, require_room: Callable[[int], None]
    ) -> None:
        """`require_room` raises unless the queue can take so many choices."""
        self._require_room = require_room
        self._model = model
        self._max_body = max_body
        # One wide character makes Python store a whole text at four bytes a character.
        self._max_text = max(max_body // 4, MIN_UNICODE_LIMIT)
        self._budget = budget
        self._threads = [ThreadPoolExecutor(1, "intake") for _ in range(len(_SIZE_CLASSES) + 1)]
        self._compilers = [ThreadPoolExecutor(MAX_COMPILES, "compiler") for _ in self._threads]
        self._extractors = ThreadPoolExecutor(MAX_EXTRACTIONS, "extractor")
        self._extraction = Extraction()
        self._turns = asyncio.Semaphore(_READS_PER_TURN)
        self.held_bytes = 0

    def close(self) -> None:
        self._extractors.shutdown(wait=False, cancel_futures=True)
        self._extraction.abort()
        for thread in (*self._threads, *self._compilers, self._extractors):
            thread.shutdown(cancel_futures=True)

    @contextlib.contextmanager
    def reservation(self) -> Iterator[Reservation]:
        reservation = Reservation()
        try:
            yield reservation
        finally:
            self._resize(reservation, 0)

    async def read(self, request: Request, kind: type[Handler], reservation: Reservation) -> Handler:
        body, key_id = await self._upload(request, reservation), request.state.key_id
        size_class = _class_of(len(body))
        handler = await _run(self._threads[size_class], kind, lambda: self._parse(kind, body, key_id))
        if isinstance(handler, _WithFiles):
            key_id = key_id_for(handler.attachments.files[0].documents, key_id)
            handler = await self._read_files(kind, handler, reservation, key_id)
        if isinstance(handler, Call) and handler.may_prepare_slowly:
            # Until it is compiled it keeps a part of its body, such as a schema, as objects.
            parsed = min(_PARSED_BYTES * reservation.size, _MAX_PARSED_BYTES)
            self._hold(reservation, handler.held_bytes + parsed)
            await _run(self._compilers[size_class], kind, functools.partial(handler.prepare, key_id))
        self._hold(reservation, handler.held_bytes)
        return handler

    async def _read_files(
        self, kind: type[Handler], parsed: _WithFiles, reservation: Reservation, key_id: str
    ) -> Handler:
        """Only a request that has a new file to extract ever waits for another's."""
        attachments, body_bytes = parsed.attachments, reservation.size
        held = body_bytes + min(_PARSED_BYTES * body_bytes, _MAX_PARSED_BYTES)
        if attachments.unread:
            self._hold(reservation, held + attachments.text_bytes)
            await _run(self._extractors, kind, lambda: self._extraction.read(attachments))
        self._hold(reservation, held + attachments.text_bytes)
        thread = self._threads[_class_of(body_bytes + attachments.text_bytes)]
        handler = await _run(thread, kind, lambda: self._make(kind, parsed.fields, key_id))
        handler.notes = attachments.notes
        return handler

    def _hold(self, reservation: Reservation, size: int) -> None:
        if not self._resize(reservation, size):
            raise self._busy()

    def _resize(self, reservation: Reservation, size: int) -> bool:
        """A request may hold as much as it leaves free, so large ones never crowd out smaller ones."""
        others = self.held_bytes - reservation.size
        if others and size > max(reservation.size, SMALL_BYTES) and others + 2 * size > self._budget:
            return False
        self.held_bytes, reservation.size = others + size, size
        return True

    def _busy(self) -> ApiError:
        cause = f"other requests fill the {self._budget} bytes for bodies and prompts, which --max-body sets"
        return ApiError.busy(cause, "memory_full")

    def _require_small_enough(self, size: int) -> None:
        if size > self._max_body:
            message = f"the body is over the limit of {self._max_body} bytes, which --max-body sets"
            raise ApiError(413, message, code="request_too_large")

    async def _upload(self, request: Request, reservation: Reservation) -> bytearray:
        """Only bytes that have come count, so an upload that stalls reserves nothing."""
        self._require_small_enough(int(request.headers.get("content-length", 0)))
        body, size, has_room = bytearray(), 0, True
        async for chunk in request.stream():
            size += len(chunk)
            self._require_small_enough(size)
            if has_room := has_room and self._resize(reservation, size):
                body += chunk
            else:  # it is read to its end, since a client that is still sending may miss the refusal
                body.clear()
                self._resize(reservation, 0)
            if size > SMALL_BYTES:
                async with self._turns:
                    await asyncio.sleep(0)
        if not has_room:
            raise self._busy()
        return body

    def _parse(self, kind: type[Handler], body: bytearray, key_id: str) -> Handler | _WithFiles:
        fields = Fields.of_body(self._load(body), translates=kind.translates)
        if issubclass(kind, Call):  # A call that the queue would refuse is not worth the time of encoding it.
            n = fields.peek("n")
            self._require_room(n if isinstance(n, int) and 1 <= n <= MAX_CHOICES else 1)
        attachments = Attachments(self._model, fields, key_id, self._max_text)
        self._extraction.recall(attachments)
        return _WithFiles(fields, attachments) if attachments.files else self._make(kind, fields, key_id)

    def _make(self, kind: type[Handler], fields: Fields, key_id: str) -> Handler:
        handler = kind(self._model, fields)
        if isinstance(handler, Call) and not handler.may_prepare_slowly:
            handler.prepare(key_id)
        return handler

    def _load(self, body: bytearray) -> object:
        """Parses the JSON, and empties `body` to free its memory."""
        encoding, size = json.detect_encoding(body), len(body)
        limit = self._max_text
        if size > limit and (encoding != "utf-8" or not body.isascii() or b"\\u" in body):
            message = f"a body with text beyond ASCII has a limit of {limit} bytes; --max-body raises it"
            raise ApiError(413, message, code="request_too_large")
        try:
            text = body.decode(encoding, "surrogatepass")
            body.clear()
            return load_json(text)
        except RecursionError:
            raise ApiError(400, "the body's JSON is nested too deeply") from None
        except ValueError as error:  # after the semicolon, Python advises its own programmers
            raise ApiError(400, f"the body is not valid JSON: {str(error).partition(';')[0]}") from None


def _class_of(size: int) -> int:
    return bisect.bisect_left(_SIZE_CLASSES, size)


async def _run(threads: ThreadPoolExecutor, kind: type[Handler], work: Callable[[], T]) -> T:
    def result_or_refusal() -> T | ApiError:
        """A refusal is returned, since a future would keep its traceback, and with that the body."""
        try:
            return work()
        except ApiError as error:
            return error.copy()
        except ValueError as error:
            return ApiError.bad_request(error, kind.prompt_field)

    result = await asyncio.get_running_loop().run_in_executor(threads, result_or_refusal)
    if isinstance(result, ApiError):
        raise result.copy()
    return result
