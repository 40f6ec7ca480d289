"""scikit-build-core's backend, plus nvcc from wheels where the CUDA module is wanted."""

import os
import shutil
import sys
from pathlib import Path

from scikit_build_core import build
from scikit_build_core.build import *  # noqa: F403

# Pinned through the meta-package: nvcc's own wheel admits an nvvm that is too new for its ptxas.
_NVCC = "cuda-toolkit[nvcc,cudart,cccl,crt,nvvm]==13.0.*"
_Settings = dict[str, str | list[str]] | None


def _wants_cuda() -> bool:
    forced = os.environ.get("JAXSPARSE_CUDA", "")
    if forced not in ("", "0", "1"):
        raise SystemExit(f"JAXSPARSE_CUDA must be 0 or 1, not {forced!r}")
    if forced:
        return forced == "1"
    driver = Path("/proc/driver/nvidia/version").exists() or shutil.which("nvidia-smi")
    return sys.platform == "linux" and bool(driver or shutil.which("nvcc"))


_EXTRA_REQUIREMENTS = [_NVCC] if _wants_cuda() else []
os.environ["JAXSPARSE_CUDA"] = "1" if _EXTRA_REQUIREMENTS else "0"  # pyproject.toml hands it to CMake


def get_requires_for_build_wheel(config_settings: _Settings = None) -> list[str]:  # type: ignore[no-redef]
    return build.get_requires_for_build_wheel(config_settings) + _EXTRA_REQUIREMENTS


def get_requires_for_build_editable(config_settings: _Settings = None) -> list[str]:  # type: ignore[no-redef]
    return build.get_requires_for_build_editable(config_settings) + _EXTRA_REQUIREMENTS
