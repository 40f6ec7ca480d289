"""The `jaxsparse` command."""

import argparse
import io
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from importlib.metadata import version

from jaxsparse._src.cli import bench, convert, info, inspect
from jaxsparse._src.core.text import plain

_COMMANDS = {"inspect": inspect, "convert": convert, "bench": bench, "info": info}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="jaxsparse", description="Sparse matrices for JAX.")
    parser.add_argument("--version", action="version", version=f"jaxsparse {version('jaxsparse')}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, command in _COMMANDS.items():
        command.add_arguments(commands.add_parser(name, help=command.__doc__, description=command.__doc__))
    args = parser.parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a draft is removed
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _say("warning", message)  # type: ignore[assignment]
            _COMMANDS[args.command].run(args)
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python would flush it again
        return 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        _say("error", "interrupted")
        return 128 + signal.SIGINT
    except (ImportError, MemoryError, OSError, RuntimeError, ValueError) as error:
        _say("error", str(error) or type(error).__name__)
        return 1
    finally:
        signal.signal(signal.SIGTERM, before)
    return 0


def _say(kind: str, message: object) -> None:
    print(f"jaxsparse: {kind}: {plain(message)}", file=sys.stderr)
