"""The orders in which other libraries store 2:4 codes and values, for a weight `[m, k]`.

A code is a nibble, as in our `meta`. In each order, its number in the buffer is the sum of a part that depends on
the row `r` and a part that depends on the group `g`.
"""

from collections.abc import Callable

import numpy as np

from jaxsparse._src.core.diagnostics import describe
from jaxsparse._src.core.host_arrays import as_bytes, empty, host_transpose, in_parallel, pieces
from jaxsparse._src.formats.semi import host as semi_host
from jaxsparse._src.formats.semi.matrix import SemiSparse

Order = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]


def _cutlass_16(r: np.ndarray, g: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    words = 64 * (r // 32) + 8 * (r % 8) + 4 * (r // 16 % 2) + r // 8 % 2
    return 4 * words, 4 * (g // 8 * 2 * len(r) + 2 * (g // 4 % 2)) + g % 4


def _cutlass_8(r: np.ndarray, g: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    words = 32 * (r // 16) + 4 * (r % 8) + r // 8 % 2
    return 8 * words, 8 * (g // 16 * 2 * len(r) + 2 * (g // 8 % 2)) + g % 8


def _cusparselt_16(r: np.ndarray, g: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    rows = 512 * -(-len(g) // 8) * (r // 64) + 128 * (r // 16 % 4) + 16 * (r % 8) + r // 8 % 2
    return rows, 512 * (g // 8) + 4 * (g % 4) + 2 * (g // 4 % 2)


def _cusparselt_8(r: np.ndarray, g: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    rows = 1024 * -(-len(g) // 16) * (r // 64) + 256 * (r // 16 % 4) + 32 * (r % 8) + 2 * (r // 8 % 2)
    return rows, 1024 * (g // 16) + 8 * (g // 2 % 4) + 4 * (g // 8 % 2) + g % 2


def _marlin(r: np.ndarray, g: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    words = 128 * (r // 64) + 64 * (r // 2 % 2) + 8 * (r // 8 % 8) + 4 * (r % 2) + r // 4 % 2
    return 4 * words, 4 * (g // 8 * 2 * len(r) + 2 * (g // 4 % 2)) + g % 4


def _codes(order: Order, buffer: np.ndarray, m: int, groups: int) -> np.ndarray:
    """Reads the codes in this order out of a buffer, as `[m, groups]`."""
    rows, columns = order(np.arange(m), np.arange(groups))
    data, codes = as_bytes(buffer), np.empty((m, groups), np.uint8)
    if (needed := (rows.max() + columns.max()) // 2 + 1) > len(data):
        raise ValueError(f"its 2:4 codes need {needed} bytes in this layout, but it has {len(data)}")

    def fill(part: slice) -> None:
        numbers = rows[part, None] + columns
        codes[part] = data[numbers >> 1] >> 4 * (numbers.astype(np.uint8) & 1) & 15

    in_parallel(fill, pieces(m, 4 * groups))
    return codes


def _matrix(kept: np.ndarray, codes: np.ndarray) -> SemiSparse:
    matrix = semi_host.from_rows(kept, codes[:, ::2] | codes[:, 1::2] << 4)
    matrix.validate()
    return matrix


def _check_shape(shape: tuple[int, ...], name: str, rows: int, columns: int) -> None:
    if len(shape) != 2 or 0 in shape or shape[0] % rows or shape[1] % columns:
        raise ValueError(f"its shape is {shape}, but the {name} layout has tiles of {rows} x {columns}")


def split_buffer(buffer: np.ndarray, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Returns the kept values that start a buffer, and the rest."""
    _check_shape(shape, "2:4", 1, 8)
    if (count := shape[0] * shape[1] // 2) >= buffer.size:
        raise ValueError(f"its shape {shape} is larger than its data, {describe(buffer)}")
    flat = buffer.reshape(-1)
    return flat[:count].reshape(shape[0], -1), flat[count:]


def cutlass(kept: np.ndarray, meta: np.ndarray, shape: tuple[int, ...]) -> SemiSparse:
    """Decodes CUTLASS's layout, whose arrays may be padded beyond `shape`.

    Float32 is 1:2, with a code for each pair.
    """
    _check_shape(shape, "2:4", 1, 8)
    (m, k), size = shape, kept.itemsize
    if kept.ndim != 2 or size > 4 or not (m <= len(kept) < m + 128 and k <= 2 * kept.shape[1] < k + 128):
        raise ValueError(f"its shape {shape} does not fit its data, {describe(kept)}")
    padded = len(kept), 2 * kept.shape[1]
    _check_shape(padded, "CUTLASS", *{1: (16, 64), 2: (32, 32), 4: (32, 16)}[size])
    groups = padded[1] // (2 if size == 4 else 4)
    if 2 * meta.nbytes != len(kept) * groups:
        raise ValueError(f"its codes, {describe(meta)}, do not fit its values, {describe(kept)}")
    codes = _codes(_cutlass_8 if size == 1 else _cutlass_16, meta, len(kept), groups)
    if size == 4:
        if ((codes != 4) & (codes != 14)).any():
            raise ValueError("its 1:2 pattern is corrupt: a code is neither 4 nor 14")
        codes = codes[:, ::2] >> 3 | (2 + (codes[:, 1::2] >> 3)) << 2
    return _matrix(kept[:m, : k // 2], codes[:m, : k // 4])


def cusparselt(buffer: np.ndarray, shape: tuple[int, ...]) -> SemiSparse:
    if buffer.itemsize > 2:
        raise ValueError(f"cuSPARSELt's layout of {buffer.dtype} is unknown. Save its to_dense().")
    kept, rest = split_buffer(buffer, shape)
    order = _cusparselt_8 if buffer.itemsize == 1 else _cusparselt_16
    return _matrix(kept, _codes(order, rest, shape[0], shape[1] // 4))


def marlin(packed: np.ndarray, meta: np.ndarray) -> SemiSparse:
    """Decodes marlin-24. Row `y` of `packed` holds kept values `16 y` to `16 y + 15` of every row, in 4 or 8 bits."""
    if (
        (packed.ndim, meta.ndim, packed.itemsize, meta.itemsize) != (2, 2, 4, 2)
        or len(packed) != len(meta)
        or packed.shape[1] not in (meta.shape[1], 2 * meta.shape[1])
    ):
        raise ValueError(f"{describe(packed)} and {describe(meta)} are not marlin-24's values and codes")
    m, k, nibbles = meta.shape[1] // 2, 32 * len(meta), packed.shape[1] == meta.shape[1]
    _check_shape((m, k), "marlin-24", 64, 32)
    s, shuffle = np.arange(16 * m), np.array([0, 2, 4, 6, 1, 3, 5, 7] if nibbles else [0, 2, 1, 3])
    u = (s - s % len(shuffle) + shuffle[s % len(shuffle)]) % 1024
    row = 64 * (s // 1024) + 8 * (u // 128) + 4 * (u // 4 % 2) + u // 8 % 4
    order = np.argsort(m * (8 * (u // 2 % 2) + 2 * (u // 32 % 4) + u % 2) + row)
    values = empty((len(packed), 16 * m), np.uint8)

    def fill(part: slice) -> None:
        fields = packed[part].view(np.uint8)
        if nibbles:
            fields = np.stack([fields & 15, fields >> 4], -1).reshape(len(fields), -1)
        values[part] = fields.take(order, 1) - np.uint8(8 if nibbles else 128)

    in_parallel(fill, pieces(*values.shape))
    codes = _codes(_marlin, meta, m, k // 4)
    words = (codes[:, ::2] | codes[:, 1::2] << 4).view(np.uint16)
    matrix = semi_host.from_leaves(values.view(np.int8).reshape(k // 2, m), host_transpose(words), k)
    matrix.validate()
    return matrix
