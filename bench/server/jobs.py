"""What the clients of the soak send: seeded jobs, and requests that must be refused."""

import json
import random
from dataclasses import dataclass

from bench.server import TOKEN_IDS
from bench.server.client import CHAT, COMPLETIONS, Json

POOL_SIZE = 32
MAX_BODY = 2**18

_PEOPLE = ("The baker", "A sailor", "My aunt", "The judge", "A child", "The doctor")
_DEEDS = ("painted", "lost", "sold", "repaired", "found", "borrowed")
_THINGS = ("a red boat", "the old clock", "nine lamps", "a café table", "the map", "two drums")
_SAMPLING: tuple[Json, ...] = (
    {"temperature": 0},
    {"temperature": 1},
    {"temperature": 0.8, "top_p": 0.9, "ignore_eos": True},
    {"temperature": 1.2, "top_k": 40, "repetition_penalty": 1.1, "ignore_eos": True},
    {"temperature": 0.7, "stop": [".", "the "]},
    {"temperature": 1, "min_p": 0.05, "n": 2},
)


@dataclass(frozen=True)
class Job:
    path: str
    body: Json


def story(rng: random.Random, sentences: int) -> str:
    """A sentence has about 7 tokens."""
    return " ".join(
        f"{rng.choice(_PEOPLE)} {rng.choice(_DEEDS)} {rng.choice(_THINGS)}." for _ in range(sentences)
    )


def chat_about(text: str) -> Json:
    return {
        "messages": [{"role": "user", "content": f"{text} What happened next?"}],
        "return_token_ids": True,
    }


def job_pool() -> list[Job]:
    rng = random.Random(0)
    documents = [story(rng, 22), story(rng, 42)]  # over one and two units of prefix reuse
    jobs = []
    for index in range(POOL_SIZE):
        shared = f"{rng.choice(documents)} " if index % 3 == 0 else ""
        text = shared + story(rng, rng.choice((1, 2, 4, 8, 16)))
        body = rng.choice(_SAMPLING) | {"seed": index, "max_tokens": rng.choice((1, 4, 12, 24, 40, 64))}
        if index % 2:
            jobs.append(Job(CHAT, body | chat_about(text)))
        else:
            prompt = rng.choices(TOKEN_IDS, k=rng.randint(1, 140)) if index % 8 == 4 else text
            jobs.append(Job(COMPLETIONS, body | {"prompt": prompt, "return_token_ids": True}))
    return jobs


def bad_requests() -> dict[str, tuple[str, bytes]]:
    """The path and the body of each bad request, by its description."""
    text, chat = {"prompt": "Hello"}, chat_about("Hello.")
    image = {"type": "image_url", "image_url": {"url": "data:,"}}
    bodies: dict[str, tuple[str, object]] = {
        "a list as the body": (CHAT, [chat]),
        "no prompt": (COMPLETIONS, {}),
        "no messages": (CHAT, {"messages": []}),
        "an unknown role": (CHAT, {"messages": [{"role": "narrator", "content": "Hello"}]}),
        "an image": (CHAT, {"messages": [{"role": "user", "content": [image]}]}),
        "an unknown model": (CHAT, chat | {"model": "another"}),
        "an unknown parameter": (CHAT, chat | {"mirostat": 2}),
        "an unknown path": ("/v1/poems", text),
        "a negative temperature": (CHAT, chat | {"temperature": -1, "stream": True}),
        "a word as max_tokens": (COMPLETIONS, text | {"max_tokens": "many"}),
        "a token beyond the vocabulary": (COMPLETIONS, {"prompt": [10**6], "stream": True}),
        "a bad prompt after a good one": (COMPLETIONS, {"prompt": [[1000], [10**6]], "max_tokens": 4000}),
        "a prompt beyond the context": (COMPLETIONS, {"prompt": [1000] * 9000, "stream": True}),
        "a body over the limit": (COMPLETIONS, {"prompt": "a" * MAX_BODY}),
    }
    encoded = {name: (path, json.dumps(body).encode()) for name, (path, body) in bodies.items()}
    return encoded | {"JSON that is cut off": (CHAT, b'{"messages": [')}
