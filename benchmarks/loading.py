"""Times load_torch and load on files in the page cache, each in a fresh process, and finds their peak memory.

python benchmarks/loading.py            needs Linux, and torch for the pickle
"""

import argparse
import concurrent.futures
import functools
import importlib.util
import multiprocessing
import os
import re
import statistics
import tempfile
import time
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

os.environ["JAX_PLATFORMS"] = "cpu"

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy

import jaxsparse
from jaxsparse._src.core.survey import Survey
from jaxsparse._src.ops.choose import choose

SHAPES = [(4096, 4096), (1024, 4096), (1024, 4096), (4096, 4096), (14336, 4096), (14336, 4096), (4096, 14336)]
LAYERS, REPEATS = 2, 5
PATTERNS: dict[str, tuple[Any, ...]] = {
    "2:4": (),
    "blocks": ((64, 64), 0.8),
    "50% zeros": ("unstructured", 0.5),
    "98% zeros": ("unstructured", 0.98),
}


def weights(pattern: str) -> dict[str, np.ndarray]:
    """The projections of a few Llama-8B layers in bfloat16, which repeat one pruned tile."""
    tile = jax.random.normal(jax.random.key(0), (1024, 1024), jnp.bfloat16)
    tile = np.asarray(tile if pattern == "dense" else jaxsparse.prune(tile, *PATTERNS[pattern]).to_dense()).T
    made = {
        shape: np.ascontiguousarray(np.tile(tile, (shape[0] // 1024, shape[1] // 1024)))
        for shape in set(SHAPES)
    }
    return {f"{layer}.{i}.weight": made[shape] for layer in range(LAYERS) for i, shape in enumerate(SHAPES)}


def write_bitmask(tensors: dict[str, np.ndarray], path: Path, two_of_four: bool = True) -> None:
    parts = {}
    for name, weight in tensors.items():
        stem, mask = name.removesuffix("weight"), weight != 0
        parts[f"{stem}compressed"] = weight[mask].reshape(len(weight), -1) if two_of_four else weight[mask]
        if not two_of_four:
            parts[f"{stem}row_offsets"] = mask.sum(1).cumsum() - mask.sum(1)
        parts[f"{stem}bitmask"] = np.packbits(mask, axis=1, bitorder="little")
        parts[f"{stem}shape"] = np.array(weight.shape)[:, None]
    safetensors.numpy.save_file(parts, path)


def write_pickle(tensors: dict[str, np.ndarray], path: Path) -> None:
    import torch

    torch.save(
        {name: torch.tensor(w.view(np.int16)).view(torch.bfloat16) for name, w in tensors.items()}, path
    )


def write_ours(tensors: dict[str, np.ndarray], path: Path) -> None:
    jaxsparse.save(path, {name: jaxsparse.SemiSparse.from_dense(w, -1) for name, w in tensors.items()})


def memory(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def once(path: Path, kind: str, pattern: str) -> tuple[float, float]:
    """Seconds, and the memory beyond the result in units of the largest tensor."""
    if kind == "pickle":
        import torch  # noqa: F401
    jax.devices()
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before, start = memory("VmRSS"), time.perf_counter()
    loaded = jax.block_until_ready((jaxsparse.load if kind == "ours" else jaxsparse.load_torch)(path))
    seconds, peak = time.perf_counter() - start, memory("VmHWM") - before
    name, expected = weights(pattern).popitem()
    assert np.array_equal(loaded[name] if pattern == "dense" else loaded[name].to_dense(), expected)
    return seconds, (peak - sum(weight.nbytes for weight in loaded.values())) / expected.nbytes


def packing() -> None:
    """Times the host's packers alone, on a weight that is in memory and whose entries have been counted."""
    for pattern in "2:4", "50% zeros":
        dense = weights(pattern)["0.4.weight"]
        survey = Survey.of([dense], -1)
        packer: Any = choose(survey, for_speed=False)[0]
        assert np.array_equal(packer.pack(dense, survey.masks[0]).to_dense(), dense)
        seconds = timeit.repeat(
            functools.partial(packer.pack, dense, survey.masks[0]), number=1, repeat=3 * REPEATS
        )
        print(
            f"packing in memory, {pattern}: {dense.nbytes / 1e6 / statistics.median(seconds):.0f} MB/s",
            flush=True,
        )


def main() -> None:
    argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter).parse_args()
    packing()
    cases: list[tuple[str, str, Callable[..., None]]] = [
        *(("safetensors", pattern, safetensors.numpy.save_file) for pattern in (*PATTERNS, "dense")),
        ("bitmask", "2:4", write_bitmask),
        ("bitmask", "50% zeros", functools.partial(write_bitmask, two_of_four=False)),
        *[("pickle", "2:4", write_pickle)] * bool(importlib.util.find_spec("torch")),
        ("ours", "2:4", write_ours),
    ]
    spawn = multiprocessing.get_context("spawn")
    for kind, pattern, write in cases:
        with (
            tempfile.TemporaryDirectory() as folder,
            concurrent.futures.ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool,
        ):
            write(weights(pattern), path := Path(folder, "weights"))
            os.sync()
            seconds, extra = zip(
                *(pool.submit(once, path, kind, pattern).result() for _ in range(REPEATS)), strict=True
            )
            rates = [round(path.stat().st_size / 1e6 / time) for time in seconds]
        print(
            f"{kind}, {pattern}: {statistics.median(rates)} MB/s ({min(rates)} to {max(rates)}), "
            f"and {max(extra):.2f} tensors beyond the result",
            flush=True,
        )


if __name__ == "__main__":
    main()
