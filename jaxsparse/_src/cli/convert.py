"""Converts a torch checkpoint to a file that jaxsparse.load opens."""

import argparse
from pathlib import Path

from jaxsparse._src.core.matrix import SparseMatrix
from jaxsparse._src.core.text import plain
from jaxsparse._src.io import store
from jaxsparse._src.io.safetensors_files import check_writable
from jaxsparse._src.torch.checkpoints import Checkpoint
from jaxsparse._src.torch.load_torch import Reader


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", type=Path, metavar="SRC", help="a torch checkpoint or folder")
    parser.add_argument(
        "target", type=Path, metavar="DST", help="the file to write, which is replaced at the end"
    )
    parser.add_argument("--no-compress", action="store_true", help="leave dense weights with zeros dense")


def run(args: argparse.Namespace) -> None:
    target = args.target.expanduser()
    check_writable(target)
    checkpoint = Checkpoint(args.source.expanduser())
    if target.exists() and any(map(target.samefile, checkpoint.files)):
        raise ValueError(f"{target} belongs to the checkpoint itself, and converting would replace it")
    reader = Reader.of_checkpoint(checkpoint, compress=not args.no_compress)
    weights = reader.each(reader.read, progress=True)
    store.save(target, weights)
    sparse = sum(isinstance(weight, SparseMatrix) for weight in weights.values())
    print(
        f"{plain(target)}: {len(weights)} weights, {sparse} of them sparse, in {target.stat().st_size:,} bytes"
    )
