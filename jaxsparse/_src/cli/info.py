"""Prints what a bug report needs: versions, devices, and which kernels loaded."""

import argparse
import contextlib
import importlib.metadata
import platform
import shutil
import subprocess
from typing import Any

import jax

from jaxsparse._src.core import native

_PACKAGES = (
    "jaxsparse",
    "jax",
    "jaxlib",
    "jax-cuda12-plugin",
    "jax-cuda13-plugin",
    "flax",
    "optax",
    "numpy",
    "scipy",
    "torch",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def run(args: argparse.Namespace) -> None:
    facts = {"Python": f"{platform.python_version()} on {platform.platform()}"}
    for name in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            facts[name] = importlib.metadata.version(name)
    facts["CPU kernels"] = f"{native.cpu.isa}, built against jaxlib {native.cpu.jaxlib_version}"
    facts["NVIDIA driver"] = _driver()
    built = (
        native.cuda if isinstance(native.cuda, str) else "built with CUDA {}.{}".format(*native.cuda.toolkit)
    )
    facts["CUDA module"] = built
    try:
        facts |= {str(device): _describe(device) for device in jax.local_devices()}
    except RuntimeError as error:
        facts["devices"] = f"JAX cannot start: {error}"
    for name, fact in facts.items():
        print(f"{name}: {fact}")


def _driver() -> str:
    if not shutil.which("nvidia-smi"):
        return "none found"
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    return subprocess.run(query, capture_output=True, text=True).stdout.partition("\n")[0]


def _describe(device: Any) -> str:
    if device not in native.local_gpus():
        return f"{device.device_kind}, which runs {'our CPU kernels' if device.platform == 'cpu' else 'plain XLA'}"
    capability, problem = device.compute_capability, native.cuda_problem()
    kernels = (
        f"plain XLA, since {problem}"
        if problem
        else f"our {'Hopper' if native.on_hopper() else 'portable'} kernels"
    )
    return f"{device.device_kind} with compute capability {capability}, which runs {kernels}"
