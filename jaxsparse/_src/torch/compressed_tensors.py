"""Decoders for the formats of compressed-tensors."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxsparse._src.core.diagnostics import describe, first_true
from jaxsparse._src.core.host_arrays import Rows, bits, empty, in_parallel, pieces
from jaxsparse._src.core.survey import unpack_mask
from jaxsparse._src.formats.semi import host as semi_host
from jaxsparse._src.ops import choose
from jaxsparse._src.torch import semi_layouts
from jaxsparse._src.torch.sources import Config, Decoded, Scales, Source

# A byte of a bitmask as two codes, or as zero unless both of its groups keep exactly two.
_CODE = np.array([0, 0, 0, 4, 0, 8, 9, 0, 0, 12, 13, 0, 14, 0, 0, 0], np.uint8)
_CODES = ((_CODE[:, None] << 4 | _CODE) * np.outer(_CODE > 0, _CODE > 0)).ravel()


def bitmask(compressed: Source, mask: Source, shape: Source, row_offsets: Source | None = None) -> Decoded:
    """Decodes both bitmask formats. The one for 2:4 keeps its values as a matrix."""
    sizes = shape.array().ravel()
    if sizes.dtype.kind not in "iu" or len(sizes) > 32:
        raise ValueError(f"its shape is given as {describe(sizes)}")
    *leading, k = full = tuple(sizes.tolist()) or (1,)
    if mask.dtype != "uint8" or (mask.shape or (1,)) != (*leading, -(-k // 8)) or k < 0:
        raise ValueError(f"its shape {full} does not fit its data: the bitmask is {describe(mask)}")
    flags, values = mask.array().reshape(math.prod(leading), -(-k // 8)), compressed.array()
    if k % 8 and (flags[:, -1] >> k % 8).any():
        raise ValueError(f"its bitmask has bits set past column {k - 1}")
    if values.ndim == 2 and len(full) == 2:
        return Decoded(_two_of_four(flags, values, k))
    starts = np.concatenate([[0], np.bitwise_count(flags).sum(1, dtype=np.int64).cumsum()])
    if starts[-1] != values.size:
        raise ValueError(f"its bitmask has {starts[-1]} bits set, but it has {values.size} values")
    if row_offsets and len(full) == 2 and not np.array_equal(row_offsets.array(), starts[:-1]):
        raise ValueError("its row_offsets disagree with its bitmask")

    def read_stored(rows: slice) -> np.ndarray:
        return values.reshape(-1)[starts[rows.start] : starts[rows.stop]]

    def read(rows: slice) -> np.ndarray:
        part = np.zeros((rows.stop - rows.start, k), values.dtype)
        bits(part).reshape(-1)[np.flatnonzero(unpack_mask(flags[rows], k))] = bits(read_stored(rows))
        return part

    if (matrix := choose.compress(Rows(full, values.dtype, read, read_stored), True, flags)) is not None:
        return Decoded(matrix)
    dense = empty((len(flags), k), values.dtype)
    in_parallel(lambda rows: np.copyto(dense[rows], read(rows)), pieces(*dense.shape))
    return Decoded(dense.reshape(sizes))


def _two_of_four(flags: np.ndarray, values: np.ndarray, k: int) -> Any:
    if k % 4 or values.shape != (len(flags), k // 2):
        raise ValueError(f"its values, {describe(values)}, are not half of its shape {(len(flags), k)}")
    if k % 8:
        flags[:, -1] |= 0x30  # a group of padding
    codes = np.empty_like(flags)
    in_parallel(lambda rows: _CODES.take(flags[rows], out=codes[rows], mode="clip"), pieces(*flags.shape))
    if not codes.all():
        row, byte = first_true(codes == 0)
        raise ValueError(
            f"its bitmask does not keep two of every four in row {row}, from column {8 * byte} on"
        )
    return semi_host.from_rows(values, codes)


def marlin(packed: Source, meta: Source, scale_packed: Source) -> Decoded:
    matrix, scale = semi_layouts.marlin(packed.array(), meta.array()), scale_packed.array()
    m, k = matrix.shape
    if scale.ndim != 2 or scale.shape[1] != m or len(scale) not in (1, k / 128):
        raise ValueError(
            f"its scales, {describe(scale)}, are not for one group of {(m, k)}, or for groups of 128"
        )
    if len(scale) > 2:
        r = np.arange(m)
        scale = scale[:, r - r % 8 + 2 * (r % 4) + r // 4 % 2]
    code_dtype = jnp.int4 if packed.shape[1] == meta.shape[1] else None
    return Decoded(matrix, Scales(scale.T, None, (1, k // len(scale)), code_dtype=code_dtype))


def scaled(
    config: Config,
    weight: Source,
    weight_scale: Source,
    weight_zero_point: Source | None = None,
    weight_g_idx: Source | None = None,
) -> Decoded:
    """Decodes a weight with scales for the tensor, for rows, for groups of columns or for blocks."""
    if weight.dtype == "uint8" and not weight_zero_point:
        raise ValueError(
            "it is uint8 with no zero points, so its bytes pack values in a way that jaxsparse cannot decode"
        )
    zero, columns = (source.array() if source else None for source in (weight_zero_point, weight_g_idx))
    return with_scales(weight.read(), config, weight_scale.array(), zero, columns)


def with_scales(
    decoded: Decoded,
    config: Config,
    weight_scale: np.ndarray,
    zero: np.ndarray | None,
    columns: np.ndarray | None,
) -> Decoded:
    shape = decoded.stored.shape
    scale = weight_scale.reshape(*weight_scale.shape, *[1] * (len(shape) - weight_scale.ndim))
    if decoded.scales or scale.ndim != len(shape) or not scale.size:
        raise ValueError(f"its scales, {describe(weight_scale)}, do not fit its shape {shape}")
    exponents = scale.dtype == np.uint8 and decoded.stored.dtype.name.startswith(
        "float8"
    )  # as MXFP8 stores them
    if exponents:
        scale = scale.view(jnp.float8_e8m0fnu)
    elif not jnp.issubdtype(scale.dtype, jnp.floating):
        raise ValueError(f"its scales, {describe(weight_scale)}, are no floats, and their meaning is unknown")
    group = tuple(_group(shape[axis], scale.shape[axis], axis, config) for axis in range(-len(shape), 0))
    if zero is not None and zero.size != scale.size:
        raise ValueError(
            f"its zero points, {describe(zero)}, do not fit its scales, {describe(weight_scale)}"
        )
    if columns is not None and (
        (columns == -1).all() or np.array_equal(columns, np.arange(shape[-1]) // group[-1])
    ):  # never set, or in order
        columns = None
    if columns is not None and (
        columns.shape not in (shape[-1:], (*shape[:-2], 1, shape[-1]), shape)
        or ((columns < 0) | (columns >= scale.shape[-1])).any()
    ):
        raise ValueError(f"its weight_g_idx does not give each column one of {scale.shape[-1]} groups")
    return decoded._replace(
        scales=Scales(scale, None if zero is None else zero.reshape(scale.shape), group, columns)
    )


def _group(size: int, count: int, axis: int, config: Config) -> int:
    """Returns how many of the `size` entries along `axis` share each of `count` scales.

    The last group may be short, so several lengths can give one count. The config chooses among them. Without one,
    the groups must be equal, and their length a power of two or the only one possible.
    """
    if count in (1, size):
        return max(1, size // count)
    stated = _stated_sides(config(), axis)
    fitting = [side for side in stated if -(-size // side) == count]
    if len(fitting) == 1:
        return fitting[0]
    if stated:
        raise ValueError(
            f"its {count} scales for {size} entries do not match one of the groups of {sorted(stated)} in config.json"
        )
    side = size // count
    if size % count or (side.bit_count() > 1 and -(-size // (side + 1)) == count):
        raise ValueError(
            f"its {count} scales do not divide {size} entries in just one way, and no config.json says how they do"
        )
    return side


def _settings(config: dict[str, Any]) -> dict[str, Any]:
    return config.get("quantization_config") or config.get("compression_config") or {}


def weight_schemes(config: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns what a config says of the weights, for each of its sets of layers."""
    return [scheme.get("weights") or {} for scheme in (_settings(config).get("config_groups") or {}).values()]


def _stated_sides(config: dict[str, Any], axis: int) -> set[int]:
    """Returns the lengths along `axis` that a config gives to groups or blocks of weights."""
    blocks = [_settings(config).get("weight_block_size")]
    for weights in weight_schemes(config):
        blocks += [weights.get("block_structure"), [weights.get("group_size")]]
    sides = [list(map(int, block.split("x"))) if isinstance(block, str) else block or [] for block in blocks]
    return {block[axis] for block in sides if len(block) >= -axis and (block[axis] or 0) > 0}
