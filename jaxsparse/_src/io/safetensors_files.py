"""Reads and writes safetensors files."""

import dataclasses
import json
import os
import shutil
from collections.abc import Mapping
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import safetensors

from jaxsparse._src.core.host_arrays import as_bytes, empty, in_parallel, pieces
from jaxsparse._src.io.open_files import OpenFile, draft_folder

_READ_BYTES = 2 << 20

DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    **{f"F{width}": f"float{width}" for width in (16, 32, 64)},
    **{
        f"{kind[0].upper()}{width}": f"{kind}{width}" for kind in ("int", "uint") for width in (8, 16, 32, 64)
    },
}


@dataclasses.dataclass(frozen=True)
class Tensor:
    file: OpenFile
    shape: tuple[int, ...]
    dtype: str
    offset: int
    nbytes: int

    def read(self) -> np.ndarray:
        """Reads the tensor. The library's own reader has no 8-bit floats, and JAX would copy its arrays again."""
        if self.dtype not in DTYPES.values():
            raise ValueError(f"its dtype is {self.dtype}, which jaxsparse does not read")
        return self._read(self.shape, self.offset)

    def rows(self, rows: slice) -> np.ndarray:
        offset = self.offset + rows.start * self.nbytes // self.shape[0]
        return self._read((rows.stop - rows.start, *self.shape[1:]), offset)

    def _read(self, shape: tuple[int, ...], offset: int) -> np.ndarray:
        array = empty(shape, jnp.dtype(self.dtype))

        def fill(part: slice) -> None:
            if self.file.read_into(as_bytes(array)[part].data, offset + part.start) != part.stop - part.start:
                raise ValueError("the file was truncated while it was read")

        in_parallel(fill, pieces(array.nbytes, 1, _READ_BYTES))
        self.file.check_unchanged()
        return array


def kind_of(file: OpenFile) -> str:
    """Classifies a file as "safetensors", "zip", "pickle" or "other" by its contents, since its name proves nothing."""
    path, start = file.path, file.read(64)
    if not start:
        raise ValueError(f"{path} is empty")
    if start.removeprefix(b"\xef\xbb\xbf").startswith(b"version https://git-lfs"):
        raise ValueError(f"{path} is a Git LFS pointer, not the checkpoint. Run `git lfs pull`.")
    if start[8:9] == b"{" and not any(start[4:8]):
        return "safetensors"
    return "zip" if start.startswith(b"PK\x03\x04") else "pickle" if start.startswith(b"\x80") else "other"


def read_header(file: OpenFile) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Returns the tensors and the metadata, once the library has checked every size against the file's."""
    try:
        with safetensors.safe_open(file.alias, framework="numpy", backend="pread"):
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(length, 8))
    except (safetensors.SafetensorError, ValueError) as error:
        raise ValueError(f"{file.path} is a damaged or truncated safetensors file: {error}") from None
    metadata, tensors = header.pop("__metadata__", None) or {}, {}
    for name, entry in sorted(header.items()):
        start, stop = entry["data_offsets"]
        dtype = DTYPES.get(entry["dtype"], entry["dtype"])
        tensors[name] = Tensor(file, tuple(entry["shape"]), dtype, 8 + length + start, stop - start)
    return tensors, metadata


def check_writable(path: Path) -> None:
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Name a file in it.")
    if path.exists() and not path.is_file():
        raise OSError(f"{path} is not a regular file, and would be replaced by one")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"{path} cannot be written, because the folder {path.parent} does not exist")


def write(path: Path, arrays: Mapping[str, np.ndarray], metadata: dict[str, str]) -> None:
    """Writes contiguous arrays. What `path` held stays until the new file is complete and on the disk."""
    specs = {
        name: safetensors.TensorSpec(
            dtype=a.dtype.name, shape=a.shape, data_ptr=a.ctypes.data, data_len=a.nbytes
        )
        for name, a in arrays.items()
    }
    check_writable(path)
    target = path.resolve()
    with draft_folder(target.parent) as folder:
        draft, fresh = folder / "draft", folder / "fresh"
        try:
            safetensors.serialize_file(specs, draft, metadata)
        except safetensors.SafetensorError as error:
            raise OSError(f"{path} cannot be written: {error}") from None
        with draft.open("r+b") as file:
            os.fsync(file.fileno())
        fresh.touch()
        shutil.copymode(target if target.exists() else fresh, draft)  # the library's files are private
        draft.replace(target)
