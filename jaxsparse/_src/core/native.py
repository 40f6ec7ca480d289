"""Loads the compiled modules, registers their handlers with XLA, and says whether they can run."""

import functools
import importlib
import importlib.util
import re
from types import ModuleType
from typing import Any

import jax
import jaxlib

from jaxsparse._src.core.diagnostics import warn_slow


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]


def _load(name: str, platform: str) -> ModuleType:
    module = importlib.import_module(name)
    # Registering a handler made with newer headers would stop JAX's own backends from starting.
    if _release(module.jaxlib_version) > _release(jaxlib.__version__):
        raise ImportError(
            f"jaxsparse was built against jaxlib {module.jaxlib_version}, which is newer than the installed "
            f"{jaxlib.__version__}. Upgrade jax, or reinstall jaxsparse."
        )
    for target, handler in module.handlers.items():
        jax.ffi.register_ffi_target(target, handler, platform=platform)
    return module


def _load_cuda() -> ModuleType | str:
    """Returns the CUDA module, or why there is none."""
    if importlib.util.find_spec("jaxsparse._src._cuda") is None:
        return "it was built without its CUDA module (for a GPU, reinstall it with JAXSPARSE_CUDA=1)"
    try:
        return _load("jaxsparse._src._cuda", "CUDA")
    except ImportError as error:
        return f"its CUDA module does not load ({error})"


cpu = _load("jaxsparse._src._cpu", "cpu")
cuda = _load_cuda()


def local_gpus() -> list[Any]:
    try:
        return list(jax.local_devices(backend="cuda"))
    except RuntimeError:  # lowering for a GPU that is elsewhere
        return []


def outruns_portable_kernels() -> bool:
    """Whether this is a data-centre Blackwell, whose dense products use tensor cores that `mma.sp` cannot reach."""
    return any(gpu.compute_capability.startswith("10.") for gpu in local_gpus())


def multiprocessors() -> int:
    """Returns how many each local GPU has. A program that is lowered for a GPU elsewhere is planned for an H100."""
    return min((gpu.core_count for gpu in local_gpus()), default=132)


def on_hopper() -> bool:
    return {gpu.compute_capability for gpu in local_gpus()} == {"9.0"}


@functools.cache
def cuda_problem() -> str:
    """Says why this process's GPUs cannot run our kernels, or returns "" if they can."""
    if isinstance(cuda, str):
        return cuda
    return next(filter(None, (cuda.device_problem(gpu.local_hardware_id) for gpu in local_gpus())), "")


def available(platform: str | None, required: bool = False) -> bool:
    """Whether to lower to our kernels. `platform` is "cpu", "cuda", or None for any other."""
    if platform == "cuda" and (problem := cuda_problem()):
        if required:
            raise RuntimeError(f"jaxsparse cannot use its kernels on this GPU: {problem}")
        warn_slow(f"jaxsparse runs plain XLA on this GPU, which is slower than dense: {problem}")
        return False
    if platform is None and required:
        raise RuntimeError("jaxsparse has kernels only for CPUs and CUDA GPUs. Use backend=None.")
    return platform is not None


def serves(platform: str | None, backend: str | None) -> bool:
    """Whether to lower an operation to our kernels, given the user's `backend`."""
    return backend != "xla" and available(platform, required=backend is not None)
