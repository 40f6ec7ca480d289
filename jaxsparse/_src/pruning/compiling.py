"""Compiles the programs that pruning runs only a few times."""

import functools
from collections.abc import Callable
from typing import Any

import jax

# On a GPU, XLA's search among its own kernels for each product would take far longer than all the products do.
untuned_jit: Callable[..., Any] = functools.partial(
    jax.jit, compiler_options={"xla_gpu_enable_triton_gemm": False, "xla_gpu_autotune_level": 0}
)
