"""Prints each weight's shape, dtype, pattern, density and bytes, as load_torch or load would give it."""

import argparse
import json
import math
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxsparse._src.core.format import format_name
from jaxsparse._src.core.matrix import SparseMatrix
from jaxsparse._src.core.pattern import Pattern
from jaxsparse._src.core.text import plain, table
from jaxsparse._src.io import store
from jaxsparse._src.io.safetensors_files import check_writable
from jaxsparse._src.io.tree_codec import name_of
from jaxsparse._src.ops.trees import one_matrix
from jaxsparse._src.pruning.picture import occupancy
from jaxsparse._src.quant.scheme import scheme_of
from jaxsparse._src.torch.checkpoints import Checkpoint, entry_of
from jaxsparse._src.torch.load_torch import Reader

_CELLS, _MOST_PANELS = 128, 100


class _Weight(NamedTuple):
    facts: dict[str, Any]
    picture: Any  # or None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "path", type=Path, metavar="PATH", help="a torch checkpoint or folder, or a jaxsparse file"
    )
    parser.add_argument("--json", action="store_true", help="print a JSON list in place of the table")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw the patterns, as .png, .svg or .pdf")


def run(args: argparse.Namespace) -> None:
    path = entry_of(args.path.expanduser())
    if args.plot:
        _check_plot(args.plot)

    def look(leaf: Any) -> _Weight | None:
        if not isinstance(leaf, np.ndarray | SparseMatrix | Pattern):
            return None
        drawn = args.plot and not isinstance(leaf, Pattern) and leaf.ndim >= 2 and 0 not in leaf.shape
        return _Weight(_facts(leaf), occupancy(_first_matrix(leaf), _CELLS) if drawn else None)

    if store.is_our_file(path):
        read = store.read_each(path, store.open_tree(path), lambda _, leaf: look(leaf))
        weights = [(name_of(steps), weight) for steps, weight in read.items() if weight]
    else:
        reader = Reader.of_checkpoint(Checkpoint(path), compress=True)
        weights = list(reader.each(lambda source: look(reader.read(source)), progress=True).items())
    if args.json:
        print(json.dumps([{"name": name, **weight.facts} for name, weight in weights], indent=1))
    else:
        _print(weights)
    if args.plot:
        _plot([(name, weight) for name, weight in weights if weight.picture is not None], args.plot)


def _facts(leaf: Any) -> dict[str, Any]:
    pattern = leaf if isinstance(leaf, Pattern) else getattr(leaf, "pattern", None)
    scheme = scheme_of(leaf)
    dtype = None if leaf is pattern else scheme.code_dtype if scheme else leaf.dtype
    bits = jax.dtypes.itemsize_bits(scheme.code_dtype) if scheme else 8 * dtype.itemsize if dtype else 0
    return {
        "shape": list(leaf.shape),
        "dtype": dtype and dtype.name,
        "quantized": scheme is not None,
        "group_size": scheme and scheme.group_size,
        "pattern": "dense" if pattern is None else format_name(pattern).split()[0],
        "block_shape": pattern and pattern.arguments().get("block_shape"),
        "density": 1.0 if pattern is None else pattern.density,
        "bytes": sum(array.nbytes for array in jax.tree.leaves(leaf)),
        "dense_bytes": math.prod(leaf.shape) * bits // 8,
    }


def _pattern_name(facts: dict[str, Any]) -> str:
    return facts["pattern"] + (" {}x{}".format(*facts["block_shape"]) if facts["block_shape"] else "")


def _print(weights: list[tuple[str, _Weight]]) -> None:
    rows = [
        [
            name,
            " x ".join(map(str, facts["shape"])) or "scalar",
            (facts["dtype"] or "none")
            + ", scaled" * facts["quantized"]
            + f" in groups of {facts['group_size']}" * bool(facts["group_size"]),
            _pattern_name(facts),
            f"{100 * facts['density']:.3g}%",
            f"{facts['bytes']:,}",
        ]
        for name, (facts, _) in weights
    ]
    print(table(["name", "shape", "dtype", "pattern", "density", "bytes"], rows, left=range(4)))
    untied = {id(weight): weight.facts for _, weight in weights}.values()
    total, dense = (sum(facts[key] for facts in untied) for key in ("bytes", "dense_bytes"))
    sparse = sum(facts["pattern"] != "dense" for facts in untied)
    print(
        f"\n{len(untied)} weights, {sparse} of them sparse: {total:,} bytes, or {dense:,} if all were dense"
    )


def _first_matrix(leaf: Any) -> Any:
    """Returns the matrix to draw: the first of a sparse batch, or a dense array's first axis against all others."""
    if isinstance(leaf, np.ndarray):
        return leaf.reshape(len(leaf), -1)
    return one_matrix(leaf, (0,) * (leaf.ndim - 2))


def _check_plot(path: Path) -> None:
    try:
        from matplotlib.backend_bases import FigureCanvasBase
    except ImportError:
        raise ImportError("--plot needs matplotlib: install jaxsparse's [plot] extra") from None
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise ValueError(f"{path} does not end in the name of a picture format, such as .png, .svg or .pdf")
    check_writable(path)


def _plot(weights: list[tuple[str, _Weight]], path: Path) -> None:
    from matplotlib.figure import Figure

    if not weights:
        raise ValueError(f"{path} was not written, because there is no matrix to draw")
    shown = sorted(weights, key=lambda pair: pair[1].facts["pattern"] == "dense")[:_MOST_PANELS]
    across = math.ceil(math.sqrt(len(shown)))
    down = math.ceil(len(shown) / across)
    figure = Figure(figsize=(3 * across, 3 * down + 0.4))
    for i, (name, (facts, picture)) in enumerate(shown):
        axes = figure.add_subplot(down, across, i + 1, xticks=[], yticks=[])
        axes.imshow(
            picture, cmap="Greys", vmin=0, vmax=picture.max() or 1, aspect="auto", interpolation="none"
        )
        about = (
            f"{' x '.join(map(str, facts['shape']))}, {_pattern_name(facts)}, {100 * facts['density']:.3g}%"
        )
        name = plain(name)
        axes.set_title(f"{name if len(name) <= 48 else '…' + name[-47:]}\n{about}", size=7, parse_math=False)
    if len(shown) < len(weights):
        figure.suptitle(f"The first {len(shown)} of {len(weights)} matrices, sparse ones first", y=1)
    figure.subplots_adjust(0.02, 0.02, 0.98, 1 - 0.2 / down, 0.08, 0.2)
    figure.savefig(path)
