"""Requests that a script adds and steps by itself."""

from farspan._generation import CacheError, Job, log_warnings

Finished = list[tuple[int, list[int]]]


class Queue(Job):
    """A request stays until a step has reported its end."""

    def is_empty(self) -> bool:
        return not self._replies

    def step(self) -> tuple[Finished, int]:
        computed = generated = 0
        for update in self._inbox.collect():
            reply = self._replies[update.request]
            if reply.finish_reason:
                continue  # another caller's steps took it past its stop string
            computed += max(
                update.prompt_tokens_done - max(reply.prompt_tokens_done, update.cached_tokens), 0
            )
            generated += reply.add(update) is not None
            if reply.finish_reason and not update.finish_reason:
                self._inbox.cancel(update.request)
        log_warnings(self._engine)
        return self._take_finished(), computed or -generated

    def _take_finished(self) -> Finished:
        ended = {request: reply for request, reply in self._replies.items() if reply.finish_reason}
        for request, reply in ended.items():
            if reply.error:  # the others are left for the next step
                error = CacheError(f"request {request}: {reply.error}")
                error.outputs = [self._replies.pop(request).output()]
                raise error
        return [(request, self._replies.pop(request).output()["token_ids"]) for request in ended]
