"""Chooses a CUDA compiler whose kernels this machine's driver can run."""

import re
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

_OLDEST_DRIVERS = {12: 525, 13: 580}  # by the major version of CUDA
_OLDEST_NVCC = 12, 9
_GET_NVCC = (
    "Get nvcc 12.9, as with `conda install -c conda-forge cuda-nvcc=12.9`, and put it on the PATH or name it in "
    "CUDACXX. Or set JAXSPARSE_CUDA=0 to build for the CPU alone."
)


class Choice(NamedTuple):
    """With neither, there is no CUDA module."""

    fetch: bool = False  # nvcc 13, from its wheels
    path: str | None = None


def driver_version() -> int | None:
    """Returns the major version of NVIDIA's driver, if there is one. Containers and WSL may have only nvidia-smi."""
    listed = Path("/proc/driver/nvidia/version")
    query = "nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"
    found = re.search(r"\b(\d{3,})\.\d+", listed.read_text() if listed.exists() else _output(*query))
    return int(found[1]) if found else None


def choose_nvcc(environment: Mapping[str, str], driver: int | None, platform: str) -> Choice:
    forced, named = environment.get("JAXSPARSE_CUDA", ""), environment.get("CUDACXX")
    if forced not in ("", "0", "1"):
        raise SystemExit(f"JAXSPARSE_CUDA must be 0 or 1, not {forced!r}")
    nvcc = named or shutil.which("nvcc", path=environment.get("PATH"))
    if forced == "0" or not (forced or (platform == "linux" and (driver or nvcc))):
        return Choice()
    if driver and driver < _OLDEST_DRIVERS[12]:
        raise SystemExit(
            f"jaxsparse's kernels need NVIDIA's driver {_OLDEST_DRIVERS[12]} or later, and this machine has {driver}. "
            "Upgrade it, or set JAXSPARSE_CUDA=0 to build for the CPU alone."
        )
    if not named and (driver is None or driver >= _OLDEST_DRIVERS[13]):
        return Choice(fetch=True)
    if not nvcc:
        raise SystemExit(
            f"NVIDIA's driver {driver} needs kernels for CUDA 12, whose nvcc has no wheel. {_GET_NVCC}"
        )
    if not (release := re.search(r"release (\d+)\.(\d+)", _output(nvcc, "--version"))):
        raise SystemExit(f"{nvcc} is not a working nvcc. {_GET_NVCC}")
    major, minor = map(int, release.groups())
    if (major, minor) < _OLDEST_NVCC:
        raise SystemExit(f"{nvcc} is for CUDA {major}.{minor}, which is too old for jaxsparse. {_GET_NVCC}")
    if driver and driver < _OLDEST_DRIVERS[min(major, 13)]:
        raise SystemExit(f"{nvcc} is for CUDA {major}, whose kernels driver {driver} cannot run. {_GET_NVCC}")
    return Choice(path=nvcc)


def _output(*command: str) -> str:
    return subprocess.run(command, capture_output=True, text=True).stdout if shutil.which(command[0]) else ""
