"""A real server on loopback, in a thread of this process."""

import contextlib
import http.client
import json
import ssl
import threading
import time
from dataclasses import dataclass

import openai
from prometheus_client.parser import text_string_to_metric_families
from text_models import END, scripted_model

from farspan import LLM
from farspan.serve.app import Guards, create_app
from farspan.serve.model import ServedModel
from farspan.serve.server import Server as Uvicorn
from farspan.serve.server import listen

# The constructs and the layout of Qwen3's template.
TEMPLATE = """\
{%- set found = namespace(question=messages | length) %}
{%- for turn in messages[::-1] %}
  {%- if found.question == messages | length and turn.role == 'user' %}
    {%- set found.question = loop.revindex0 %}
  {%- endif %}
{%- endfor %}
{%- for tool in tools or [] %}{{ '<|start|>tool ' + tool | tojson + '<|end|>' }}{% endfor %}
{%- for turn in messages %}
  {{- '<|start|>' + turn.role + ':' }}
  {%- if loop.index0 > found.question and turn.reasoning_content is string %}
    {{- '<think>' + turn.reasoning_content.strip('\\n') + '</think>' }}
  {%- endif %}
  {{- turn.content }}
  {%- for call in turn.tool_calls %}{{ '<tool_call>' + call.function | tojson + '</tool_call>' }}{% endfor %}
  {{- '<|end|>' }}
{%- endfor %}
{%- if add_generation_prompt %}
  {{- '<|start|>assistant:' }}
  {%- if enable_thinking is defined %}
    {{- '<think>\\n' if enable_thinking else '<think>\\n\\n</think>\\n\\n' }}
  {%- endif %}
{%- endif %}"""
# Options of an HTTP client for loopback. This context spares each client the loading of all certificates.
LOOPBACK = {"trust_env": False, "verify": ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)}
HELLO = [{"role": "user", "content": "Hello"}]


@dataclass
class Server:
    llm: LLM
    port: int
    client: openai.OpenAI

    def send(self, path, body=None, headers=None):
        """Returns the connection, with the request sent."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, data, headers or {})
        return connection

    def fetch(self, path, body=None, headers=None):
        with contextlib.closing(self.send(path, body, headers)) as connection:
            response = connection.getresponse()
            response.text = response.read().decode()
            return response

    def metrics(self):
        families = text_string_to_metric_families(self.fetch("/metrics").text)
        return {
            " ".join([one.name, *one.labels.values()]): one.value
            for family in families
            for one in family.samples
        }


def client_for(url, key="none"):
    return openai.OpenAI(
        base_url=f"{url}/v1",
        api_key=key,
        max_retries=0,
        http_client=openai.DefaultHttpxClient(**LOOPBACK),
    )


@contextlib.contextmanager
def serving(folder, guards=None, **options):
    with listen("127.0.0.1", 0) as listener, LLM(folder, threads=1, **options) as llm:
        port = listener.getsockname()[1]
        app = create_app(ServedModel(llm, ["m"]), guards or Guards(), options.get("max_num_seqs", 64))
        server = Uvicorn(app, drain_seconds=0)
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            with client_for(f"http://127.0.0.1:{port}") as client:
                yield Server(llm, port, client)
        finally:
            server.should_exit = True
            thread.join()


def saying(folder, pieces, *, special=(), template=TEMPLATE):
    """A model whose reply is these pieces, a token each, and then the end."""
    added = {str(260 + i): {"content": piece, "special": piece in special} for i, piece in enumerate(pieces)}
    return scripted_model(folder, [*map(int, added), END], added_tokens_decoder=added, chat_template=template)


def wait_until(holds):
    deadline = time.monotonic() + 60
    while not holds():
        assert time.monotonic() < deadline, "it never came about"
        time.sleep(0.002)


@contextlib.contextmanager
def held_at(llm, position):
    """Stops the engine in the step that reaches a position. Gives an event that says when it is there."""
    reached, released = threading.Event(), threading.Event()

    def hold(name, array, positions):
        if positions[-1] >= position:
            reached.set()
            released.wait(60)

    with llm.hook("layers.0.x_input", hold):
        try:
            yield reached
        finally:
            released.set()


def chat_both_ways(server, messages=HELLO, **options):
    """(reasoning, content, calls, finish_reason), which must be the same whole and streamed.

    A call is its name and its arguments, which stay text if they were cut off.
    """
    create = server.client.chat.completions.create
    [choice] = create(model="m", messages=messages, **options).choices
    calls = [(call.function.name, call.function.arguments) for call in choice.message.tool_calls or []]
    whole = choice.message.reasoning_content or "", choice.message.content or "", calls, choice.finish_reason

    parts = [chunk.choices[0] for chunk in create(model="m", messages=messages, stream=True, **options)]
    deltas = [part.delta for part in parts]
    assert deltas[0].role == "assistant" and not any(part.finish_reason for part in parts[:-1])
    streamed_calls = []
    for piece in (piece for delta in deltas for piece in delta.tool_calls or []):
        is_first = piece.index == len(streamed_calls)
        assert bool(piece.id) == bool(piece.function.name) == is_first
        name, arguments = (piece.function.name, "") if is_first else streamed_calls.pop()
        streamed_calls.append((name, arguments + piece.function.arguments))
    assert whole == (
        "".join(getattr(delta, "reasoning_content", "") for delta in deltas),
        "".join(delta.content or "" for delta in deltas),
        streamed_calls,
        parts[-1].finish_reason,
    )
    return *whole[:2], [(name, _decoded(arguments)) for name, arguments in calls], whole[3]


def _decoded(arguments):
    try:
        return json.loads(arguments)
    except ValueError:
        return arguments
