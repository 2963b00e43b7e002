"""The `farspan` command. Each command is the module of its name, with `add_arguments` and `run`."""

import argparse
import importlib
import io
import os
import signal
import sys
from collections.abc import Sequence

from farspan import __version__, _core
from farspan.cli._output import print_error
from farspan.cli._parser import Parser

_COMMANDS = {
    "run": "answer one prompt",
    "chat": "hold a conversation",
    "read": "compute documents now, and keep them under a name for --doc",
    "serve": "serve a model over OpenAI's HTTP API",
    "needle": "hide a number in a long prompt and have the model find it",
    "trace": "save a model's intermediate values for some tokens",
    "diff": "find where two traces or raw folders part",
    "check": "find the wrong op in a raw folder, or compare a model with transformers",
    "vectors": "write the kernels' test inputs and expected outputs",
    "plan": "work out the memory of a context, or the tokens, memory and time of files",
    "cache": "list, remove, refresh or clear what a --kv-dir holds",
    "bench": "measure the speeds of prefill and decode",
    "info": "describe this build and machine, and a model",
}
_BAD_INPUT = 2


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status."""
    try:
        _prepare_streams()
        status = _dispatch(sys.argv[1:] if argv is None else list(argv))
        sys.stdout.flush()
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 128 + signal.SIGINT
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    except (ValueError, OSError, MemoryError, _core.RanksGone) as error:
        print_error(error)
        return _BAD_INPUT
    finally:
        _drop_unwritable_output()
    return status


def _prepare_streams() -> None:
    """Python has None for a stream that was closed when the process began."""
    if sys.stderr is None:
        sys.stderr = io.StringIO()  # `print` would put notes among the results
    if sys.stdout is None:
        raise OSError("standard output is closed; to discard the result, redirect it to /dev/null")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a model can write what the locale cannot


def _drop_unwritable_output() -> None:
    """Python flushes once more at exit, and would report a broken pipe or a full disk again."""
    for stream in filter(None, [sys.stdout, sys.stderr]):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _dispatch(argv: list[str]) -> int:
    # Subparsers would import every command, and allow no flag between two positional arguments.
    name = _command_parser().parse_args(argv[:1]).command
    command = importlib.import_module(f"{__name__}.{name}")
    parser = Parser(prog=f"farspan {name}", description=command.__doc__)
    parser.add_argument("--json", action="store_true", help="write the result as JSON")
    parser.add_argument("-q", "--quiet", action="store_true", help="show no progress")
    command.add_arguments(parser)
    status: int = command.run(parser.parse(argv[1:]))
    return status


def _command_parser() -> Parser:
    parser = Parser(
        prog="farspan",
        usage="farspan COMMAND [arguments]",
        description="commands:\n" + "\n".join(f"  {name:9}{does}" for name, does in _COMMANDS.items()),
        epilog="`farspan COMMAND --help` lists a command's arguments.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("command", metavar="COMMAND", choices=_COMMANDS, help=argparse.SUPPRESS)
    parser.add_argument("--version", action="version", version=f"farspan {__version__}")
    return parser
