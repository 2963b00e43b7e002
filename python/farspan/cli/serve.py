"""Serves a model over OpenAI's and Anthropic's HTTP APIs, until SIGTERM or Ctrl-C."""

import argparse
import gc
import ipaddress
import logging
import os
import signal
import sys

from farspan import _checks
from farspan._sizes import parse_size
from farspan.cli import _flags
from farspan.cli._model import add_model_arguments, open_model
from farspan.cli._output import print_json, print_note
from farspan.cli._stored import open_stored, restore_stored
from farspan.cli._values import count, index, list_of
from farspan.serve.keys import salt_of_key

_KEY_VARIABLE = "FARSPAN_API_KEY"
# While a thread parses a request, the event loop waits this long for the GIL after each system call.
_SWITCH_SECONDS = 0.0002


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add = parser.add_argument
    add("--doc", metavar="NAME", help="open the model, and the --kv-dir, as `farspan read` did for NAME")
    add("--host", default="127.0.0.1", help="default 127.0.0.1, which only this machine reaches")
    add("--port", type=int, default=8000, metavar="N", help="default 8000; 0 takes a free one")
    add(
        "--api-key",
        action="append",
        metavar="KEY",
        help=f"that clients must send; each of several has its own cache; default: ${_KEY_VARIABLE}",
    )
    add(
        "--served-model-name",
        type=list_of(str),
        metavar="NAME,...",
        help="what clients ask for; default: MODEL",
    )
    add(
        "--allowed-origins",
        type=list_of(str.strip),
        default=[],
        metavar="URL,...",
        help="web pages that may call it; * is any",
    )
    add(
        "--allowed-hosts",
        type=list_of(str.strip),
        metavar="NAME,...",
        help="names that clients or a proxy may call it by; * is any, the default if --host is not loopback",
    )
    add("--max-body", default="64MiB", metavar="SIZE", help="of a request; default 64MiB")
    add("--max-queue", type=count, default=2048, metavar="N", help="sequences that run or wait; default 2048")
    add(
        "--drain-timeout",
        type=index,
        default=600,
        metavar="SECONDS",
        help="for requests to end after SIGTERM; default 600",
    )


def run(arguments: argparse.Namespace) -> int:
    try:
        from farspan.serve.app import Guards, create_app
        from farspan.serve.connections import raise_file_limit
        from farspan.serve.model import ServedModel
        from farspan.serve.server import Server, listen, url_of
    except ModuleNotFoundError as error:
        raise OSError(f"serve needs {error.name}: pip install 'farspan[serve]'") from None
    given = arguments.api_key or ([os.environ[_KEY_VARIABLE]] if _KEY_VARIABLE in os.environ else [])
    keys = [_checks.text("--api-key", key).strip() for key in given]
    if not all(keys):
        raise ValueError(f"--api-key or {_KEY_VARIABLE} is empty; leave both out to ask for no key")
    if not arguments.host:
        raise ValueError("--host is empty; to listen on every address, give 0.0.0.0")
    max_body = parse_size("--max-body", arguments.max_body)
    port = _checks.integer("--port", arguments.port, low=0, high=65535)
    # Only a server's one tenant sees what was stored for no key.
    open_stored(arguments, [*map(salt_of_key, keys), *([""] if len(set(keys)) < 2 else [])])

    # The port is taken first, since loading may take minutes.
    with listen(arguments.host, port) as listener, open_model(arguments) as llm:
        restore_stored(llm, arguments)
        model = ServedModel(llm, arguments.served_model_name or [arguments.model])
        is_local = ipaddress.ip_address(listener.getsockname()[0]).is_loopback
        hosts = [arguments.host, *(arguments.allowed_hosts or ([] if is_local else ["*"]))]
        guards = Guards(keys, max_body, arguments.max_queue, arguments.allowed_origins, hosts)
        raise_file_limit(arguments.max_queue)
        sys.setswitchinterval(_SWITCH_SECONDS)
        app = create_app(model, guards, **_flags.given(arguments, {"max_num_seqs": {}}))
        server = Server(app, arguments.drain_timeout)
        for stop in (signal.SIGTERM, signal.SIGINT):  # uvicorn handles them only while it runs.
            signal.signal(stop, server.handle_exit)
        logging.basicConfig(format="%(asctime)s %(message)s")
        logging.getLogger("farspan").setLevel(logging.WARNING if arguments.quiet else logging.INFO)
        if not keys and not is_local:
            logging.warning("farspan: other machines can reach this server, and it has no --api-key")
        if model.capacity < (length := llm.info()["max_model_len"]):
            logging.warning(
                "farspan: the KV cache holds %d tokens, so a request may not have the model's length of %d; "
                "raise --kv-memory, or set --kv-dir",
                model.capacity,
                length,
            )
        if arguments.json:
            print_json({"url": url_of(listener), "models": model.names})
        print_note(arguments, f"Serving {model.names[0]} at {url_of(listener)}/v1")
        print_note(arguments, f"To ask about documents in a browser, open {url_of(listener)}/")
        gc.freeze()  # A garbage collection blocks the event loop, and need not visit long-lived objects.
        server.run([listener])
    return 0
