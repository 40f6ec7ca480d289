"""Times x @ w for a shape and a pattern beside XLA's dense product, on this device."""

import argparse
import json
import re
import time
from typing import Any

import jax
import jax.numpy as jnp

from jaxsparse._src.cli.timing import JitLoop, check, enough, measure
from jaxsparse._src.core.format import format_name
from jaxsparse._src.core.structures import group_of
from jaxsparse._src.core.text import table
from jaxsparse._src.ops.convert import asarray, convertible
from jaxsparse._src.ops.trees import is_matrix
from jaxsparse._src.pruning.prune import prune
from jaxsparse._src.pruning.reformat import reformat_model
from jaxsparse._src.quant.quantize import quantize

_MOST_ENTRIES = 2**31 - 1  # of any operand
_LAUNCH_SECONDS = 0.02
_TOLERANCE = 2e-2  # which allows for bfloat16, and for TF32 in the dense product


def _sizes(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"([1-9][0-9]{0,9})\s*[xX,]\s*([1-9][0-9]{0,9})", text.strip())):
        raise argparse.ArgumentTypeError(f"{text!r} is not two sizes, such as 4096x14336")
    return int(match[1]), int(match[2])


def _pattern(text: str) -> Any:
    try:
        return text if text == "unstructured" or group_of(text) else _sizes(text)
    except argparse.ArgumentTypeError:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not 2:4, another N:M, unstructured or a block such as 64x64"
        ) from None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--shape", type=_sizes, default=(4096, 4096), metavar="INxOUT", help="of the weight (4096x4096)")
    add(
        "--pattern",
        type=_pattern,
        default="2:4",
        help="2:4 (the default), another N:M, unstructured, or a block such as 64x64",
    )
    add("--amount", type=float, help="the fraction of zeros (0.9, unless the pattern is N:M)")
    add("--format", choices=list(convertible()), help="to store it in (what reformat_model would choose)")
    add("--tokens", type=int, nargs="+", default=[1, 16, 256], help="the rows of x (1 16 256)")
    add(
        "--dtype", choices=["bfloat16", "float16", "float32"], help="float32 on a CPU, and otherwise bfloat16"
    )
    add(
        "--quantize", choices=["int4", "int8", "float8_e4m3fn"], help="the dtype of the sparse weight's codes"
    )
    add("--group-size", type=int, help="how many inputs share a scale, a multiple of 32 (all)")
    add("--json", action="store_true", help="print JSON in place of the table")


def run(args: argparse.Namespace) -> None:
    (k, n), device = args.shape, jax.devices()[0]
    if min(args.tokens) < 1:
        raise ValueError(f"--tokens must be at least 1, not {min(args.tokens)}")
    if max(k * n, max(args.tokens) * max(k, n)) > _MOST_ENTRIES:
        raise ValueError(
            f"at {k}x{n} and {max(args.tokens)} tokens, an operand would have 2^31 entries or more"
        )
    if args.group_size is not None and not args.quantize:
        raise ValueError("--group-size needs --quantize")
    dtype = args.dtype or ("float32" if device.platform == "cpu" else "bfloat16")
    group = group_of(args.pattern)
    amount = (1 - group[0] / group[1] if group else 0.9) if args.amount is None else args.amount
    dense = jax.random.normal(jax.random.key(0), (k, n), dtype)
    w = prune(dense, args.pattern, amount, format=args.format)
    if args.pattern == "unstructured" and not args.format:
        chosen = reformat_model({"w": w.to_dense()})["w"]
        w = chosen if is_matrix(chosen) else asarray(w, "bitmap")
    if not w.values.any():
        raise ValueError(f"with --amount {amount}, nothing of the weight is left")
    w = quantize(w, args.quantize, group_size=args.group_size) if args.quantize else w
    weights = {"sparse": _copies(w), "dense": _copies(w.to_dense())}
    results = [_compare(jax.random.normal(jax.random.key(1), (m, k), dtype), weights) for m in args.tokens]
    sizes = {f"{name}_bytes": copies[0].nbytes for name, copies in weights.items()}
    if args.json:
        case = {
            "shape": args.shape,
            "pattern": args.pattern,
            "amount": amount,
            "format": format_name(w.pattern),
            "dtype": dtype,
            "quantize": args.quantize,
            "group_size": args.group_size,
        }
        print(json.dumps({"device": device.device_kind, **case, **sizes, "results": results}, indent=1))
        return
    print(
        f"{w} on {device.device_kind}: {sizes['sparse_bytes'] / sizes['dense_bytes']:.1%} of the dense bytes\n"
    )
    rows = [
        [
            r["tokens"],
            f"{r['sparse_us']:.1f}",
            f"{r['dense_us']:.1f}",
            f"{r['speedup']:.2f}x",
            f"{r['spread']:.0%}",
        ]
        for r in results
    ]
    print(table(["tokens", "sparse (us)", "dense (us)", "speedup", "spread"], rows, left=()))


def _copies(w: Any) -> list[Any]:
    return enough(lambda i: jax.tree.map(jnp.copy, w) if i else w)


def _compare(x: jax.Array, weights: dict[str, list[Any]]) -> dict[str, Any]:
    programs = {name: _program(x, copies) for name, copies in weights.items()}
    times = measure(programs)
    check("the sparse product", programs["sparse"].result(), programs["dense"].result(), _TOLERANCE)
    sparse, dense = times["us"]["sparse"], times["us"]["dense"]
    if min(sparse, dense) <= 0:
        raise RuntimeError("the timings were all noise. Try again when the device is idle.")
    return {
        "tokens": len(x),
        "sparse_us": sparse,
        "dense_us": dense,
        "speedup": dense / sparse,
        "spread": times["spread"],
    }


def _program(x: jax.Array, weights: list[Any]) -> JitLoop:
    """Builds a timed program with enough rounds for a launch to outlast its dispatch many times over."""
    rounds = 1
    while True:
        program = JitLoop(lambda x, w: x @ w, x, weights, rounds)
        for _ in range(2):
            start = time.perf_counter()
            program.launch()
            program.wait()
        if (seconds := time.perf_counter() - start) >= _LAUNCH_SECONDS / 2:
            return program
        rounds = round(rounds * _LAUNCH_SECONDS / seconds)
