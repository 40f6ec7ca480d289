"""scikit-build-core's backend, which also decides whether to build the CUDA module, and with which nvcc."""

import os
import sys

from jaxsparse_toolchain import choose_nvcc, driver_version
from scikit_build_core import build
from scikit_build_core.build import *  # noqa: F403

# Pinned through the meta-package: nvcc's own wheel admits an nvvm that is too new for its ptxas.
_NVCC = "cuda-toolkit[nvcc,cudart,cccl,crt,nvvm]==13.0.*"
_Settings = dict[str, str | list[str]] | None

_CHOICE = choose_nvcc(os.environ, driver_version(), sys.platform)
_EXTRA_REQUIREMENTS = [_NVCC] if _CHOICE.fetch else []
# pyproject.toml hands this to CMake.
os.environ["JAXSPARSE_CUDA"] = "1" if _CHOICE.fetch or _CHOICE.path else "0"
if _CHOICE.path:
    os.environ["CUDACXX"] = _CHOICE.path


def get_requires_for_build_wheel(config_settings: _Settings = None) -> list[str]:  # type: ignore[no-redef]
    return build.get_requires_for_build_wheel(config_settings) + _EXTRA_REQUIREMENTS


def get_requires_for_build_editable(config_settings: _Settings = None) -> list[str]:  # type: ignore[no-redef]
    return build.get_requires_for_build_editable(config_settings) + _EXTRA_REQUIREMENTS
