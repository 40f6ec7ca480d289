"""What the benchmarks add to the timer of `jaxsparse bench`."""

import argparse
import json
import platform
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import jax

from jaxsparse._src.cli.timing import JitLoop, check, enough, measure

__all__ = ["HostLoop", "JitLoop", "check", "command_line", "enough", "measure", "record"]


class HostLoop:
    """Calls a function of NumPy's or SciPy's."""

    def __init__(self, fn: Callable[[], Any], calls: int) -> None:
        self.result, self.calls = fn, calls

    def launch(self) -> None:
        for _ in range(self.calls):
            self.result()

    def wait(self) -> None:
        pass


def command_line(about: str, sections: Collection[str] = ()) -> argparse.ArgumentParser:
    """Takes the sections to run, if there are any, and the file for `record`."""
    parser = argparse.ArgumentParser(description=about, formatter_class=argparse.RawTextHelpFormatter)
    if sections:
        parser.add_argument("sections", nargs="+", choices=sections)
    parser.add_argument("--out", type=Path, help="a JSON-lines file to append to, for report.py")
    return parser


def record(path: Path | None, **row: Any) -> None:
    """Prints a result, and appends it to a JSON-lines file."""
    print(*(f"{key}={value}" for key, value in row.items()), flush=True)
    device = jax.devices()[0].device_kind.replace("cpu", platform.machine())
    if path:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a") as file:
            print(json.dumps(row | {"device": device, "jax": jax.__version__}), file=file)
