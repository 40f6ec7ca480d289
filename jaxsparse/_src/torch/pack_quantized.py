"""Decodes compressed-tensors' `pack-quantized`, in which each int32 holds codes of 4 or 8 bits, lowest first."""

import jax.numpy as jnp
import numpy as np

from jaxsparse._src.core.diagnostics import describe
from jaxsparse._src.core.host_arrays import empty, in_parallel, pieces
from jaxsparse._src.torch.compressed_tensors import weight_schemes, with_scales
from jaxsparse._src.torch.sources import Config, Decoded, Source


def decode(
    config: Config,
    packed: Source,
    weight_scale: Source,
    weight_shape: Source,
    weight_zero_point: Source | None = None,
    weight_g_idx: Source | None = None,
) -> Decoded:
    """Decodes a matrix, or a stack of experts. Each of those may be several projections, one above another."""
    heights, k = _projections(weight_shape.array(), packed)
    bits, scale = _bits(k, packed, config), weight_scale.array()
    zero, columns = (source.array() if source else None for source in (weight_zero_point, weight_g_idx))
    if zero is not None and zero.dtype == np.int32:  # early releases left them in int8
        zero = _zero_points(zero, heights, bits)
    if len(packed.shape) == 3 and scale.shape == (packed.shape[0], len(heights)):  # one for each projection
        scale = scale.repeat(heights, -1)
        zero = zero.repeat(heights, -1) if zero is not None and zero.shape[-1:] == (len(heights),) else zero
    if columns is not None and columns.ndim == 2:
        columns = _orders(columns, heights, k, packed)
    decoded = with_scales(Decoded(_unpacked(packed.array(), bits, k)), config, scale, zero, columns)
    assert decoded.scales is not None
    return decoded._replace(
        scales=decoded.scales._replace(code_dtype=jnp.int4 if bits == 4 else None, stacked=True)
    )


def _projections(sizes: np.ndarray, packed: Source) -> tuple[list[int], int]:
    """Returns the outputs of each projection that a matrix joins, and their inputs."""
    if sizes.dtype.kind in "iu" and len(packed.shape) >= 2 and sizes.size:
        *batch, m, _ = packed.shape
        if sizes.shape == (len(packed.shape),) and tuple(sizes[:-1]) == packed.shape[:-1]:
            return [m], int(sizes[-1])
        if (
            batch and sizes.shape[:-1] == tuple(batch) and sizes.shape[-1] % 2 == 0
        ):  # the experts' own, stacked
            each = sizes.reshape(-1, sizes.shape[-1] // 2, 2)
            heights, widths = each[0].T
            if (
                (each == each[0]).all()
                and heights.min() > 0
                and heights.sum() == m
                and (widths == widths[0]).all()
            ):
                return heights.tolist(), int(widths[0])
    shown = sizes.tolist() if sizes.size <= 8 else describe(sizes)
    raise ValueError(f"its weight_shape, {shown}, does not fit its data, {describe(packed)}")


def _bits(k: int, packed: Source, config: Config) -> int:
    stated = {scheme["num_bits"] for scheme in weight_schemes(config()) if scheme.get("num_bits")}
    fitting = [bits for bits in sorted(stated) or range(1, 9) if -(-k * bits // 32) == packed.shape[-1] > 0]
    if fitting not in ([4], [8]):
        found = " or ".join(map(str, fitting)) or "no number of"
        raise ValueError(
            f"its data, {describe(packed)}, holds {k} columns in {found} bits"
            f"{f', of the {sorted(stated)} in config.json' * bool(stated)}, and jaxsparse decodes 4 and 8"
        )
    return fitting[0]


def _unpacked(words: np.ndarray, bits: int, count: int) -> np.ndarray:
    """Returns the first `count` codes of each row, in int8."""
    rows = np.ascontiguousarray(words).reshape(-1, words.shape[-1]).view(np.uint8)
    codes = empty((len(rows), count), np.uint8)

    def fill(part: slice) -> None:
        fields = rows[part]
        if bits == 4:
            fields = np.stack([fields & 15, fields >> 4], -1).reshape(len(fields), -1)
        codes[part] = fields[:, :count] - np.uint8(1 << bits - 1)

    in_parallel(fill, pieces(*codes.shape))
    return codes.view(np.int8).reshape(*words.shape[:-1], count)


def _zero_points(words: np.ndarray, heights: list[int], bits: int) -> np.ndarray:
    """Unpacks zero points, which are packed along the outputs of each projection."""
    ends = np.cumsum([-(-height * bits // 32) for height in heights])
    if words.ndim < 2 or words.shape[-2] != ends[-1]:
        raise ValueError(f"its zero points, {describe(words)}, do not pack those of {sum(heights)} outputs")
    parts = zip(np.split(words.swapaxes(-1, -2), ends[:-1], -1), heights, strict=True)
    return np.concatenate([_unpacked(part, bits, height) for part, height in parts], -1).swapaxes(-1, -2)


def _orders(columns: np.ndarray, heights: list[int], k: int, packed: Source) -> np.ndarray:
    """Returns the group of every entry of a stack in which each projection has its own order of activations."""
    if columns.shape != (*packed.shape[:-2], len(heights) * k):
        raise ValueError(f"its weight_g_idx, {describe(columns)}, does not fit its data, {describe(packed)}")
    each = columns.reshape(len(columns), len(heights), k)
    if (each == each[0, 0]).all():
        return each[0, 0]
    return each[:, :1] if (each == each[:, :1]).all() else each.repeat(heights, 1)
