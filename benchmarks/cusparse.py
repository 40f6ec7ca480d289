"""cuSPARSE's generic API, called directly on torch's tensors and replayed as CUDA graphs.

Sums are float32, as ours are. Each product runs on every algorithm that takes it, analysed ahead of the timing.
"""

import ctypes
import functools
from collections.abc import Iterator
from typing import Any

import jax
import torch
from torch_peers import Graph, tensor

_TYPES = {torch.float32: 0, torch.float16: 2, torch.bfloat16: 14}
_ALGORITHMS = {"SpMV": (2, 3), "SpMM": (4, 6, 12), "SDDMM": (0,)}  # all that there are for CSR
_INT32, _ROW_MAJOR, _NOT_SUPPORTED = 2, 2, 10
_ONE, _ZERO = (ctypes.pointer(ctypes.c_float(number)) for number in (1, 0))


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcusparse.so.12")  # which torch has loaded


def _call(name: str, *arguments: Any) -> None:
    pointers = (ctypes.c_void_p(a.data_ptr()) if isinstance(a, torch.Tensor) else a for a in arguments)
    if status := getattr(_library(), f"cusparse{name}")(*pointers):
        raise (NotImplementedError if status == _NOT_SUPPORTED else RuntimeError)(
            f"cusparse{name} gave {status}"
        )


def _create(name: str, *arguments: Any) -> ctypes.c_void_p:
    made = ctypes.c_void_p()
    _call(f"Create{name}", ctypes.byref(made), *arguments)
    return made


_handle = functools.cache(lambda: _create(""))


def _dense(array: torch.Tensor) -> ctypes.c_void_p:
    sizes = list(map(ctypes.c_int64, array.shape))
    if array.ndim == 1:
        return _create("DnVec", *sizes, array, _TYPES[array.dtype])
    return _create("DnMat", *sizes, sizes[1], array, _TYPES[array.dtype], _ROW_MAJOR)


def _sparse(w: Any, values: torch.Tensor) -> ctypes.c_void_p:
    sizes = map(ctypes.c_int64, (*w.shape, w.nse))
    return _create(
        "Csr", *sizes, tensor(w.indptr), tensor(w.indices), values, _INT32, _INT32, 0, _TYPES[values.dtype]
    )


def programs(
    w: Any, x: jax.Array, left: jax.Array | None, calls: int, rounds: int
) -> Iterator[tuple[str, Graph]]:
    """For `w @ x`, or if `left` is given, for `left @ x.T` at the pattern of `w`."""
    name = "SDDMM" if left is not None else "SpMV" if x.ndim == 1 else "SpMM"
    for algorithm in _ALGORITHMS[name]:
        right = tensor(x)
        result = right.new_zeros(w.nse if left is not None else (w.shape[0], *x.shape[1:]))
        if left is None:
            operands = _sparse(w, tensor(w.values)), _dense(right), _ZERO, _dense(result)
        else:
            operands = _dense(tensor(left)), _dense(right), _ZERO, _sparse(w, result)
        operations = {"SpMV": [0], "SpMM": [0, 0], "SDDMM": [0, 1]}[name]  # 1 transposes
        arguments, size = (
            (_handle(), *operations, _ONE, *operands, _TYPES[torch.float32], algorithm),
            ctypes.c_size_t(),
        )

        def run(
            step: str, *last: Any, arguments: Any = arguments, result: torch.Tensor = result
        ) -> torch.Tensor:
            _call("SetStream", _handle(), ctypes.c_void_p(torch.cuda.current_stream().cuda_stream))
            _call(name + step, *arguments, *last)
            return result

        try:
            run("_bufferSize", ctypes.byref(size))
            scratch = right.new_empty(size.value + 1, dtype=torch.uint8)
            run("_preprocess", scratch)
            run("", scratch)
        except NotImplementedError:
            continue
        yield f"cusparse {algorithm}", Graph(run, "", [scratch] * calls, rounds)
