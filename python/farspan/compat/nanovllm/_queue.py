"""Requests that a script adds and steps by itself."""

from farspan._generation import Job, log_warnings, newly_computed, outputs_of

Finished = list[tuple[int, list[int]]]


class Queue(Job):
    """A request stays until a step has reported its end."""

    def is_empty(self) -> bool:
        return not self.replies

    def step(self) -> tuple[Finished, int]:
        computed = generated = 0
        for update in self._inbox.collect():
            reply = self.replies[update.request]
            if reply.finish_reason:
                continue  # another caller's steps took it past its stop string
            computed += newly_computed(update, reply.prompt_tokens_done)
            generated += self._add(update) is not None
        log_warnings(self._engine)
        return self._take_finished(), computed or -generated

    def _take_finished(self) -> Finished:
        ended = {request: reply for request, reply in self.replies.items() if reply.finish_reason}
        for request, reply in ended.items():
            if reply.error:  # the others are left for the next step
                error = reply.error_type(f"request {request}: {reply.error}")
                error.outputs = outputs_of([self.replies.pop(request)])
                raise error
        return [(request, self.replies.pop(request).fields()["token_ids"]) for request in ended]
