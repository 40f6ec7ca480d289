"""Random operands, and float64 answers worked out without jaxsparse."""

import contextlib
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special

from jaxsparse import CSR, Bitmap, BlockSparse, SemiSparse, SparseMatrix
from jaxsparse._src.formats.bitmap.pattern import BitmapPattern
from jaxsparse._src.formats.block.pattern import BlockPattern
from jaxsparse._src.formats.csr.pattern import CsrPattern
from jaxsparse._src.ops.panels import in_panels

FLOATS = ["bfloat16", "float16", "float32", "float64"]
BACKENDS = ["xla", "native", "portable"]
PAIRS = list(itertools.combinations(range(4), 2))

ACTIVATIONS = {
    None: lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
    "gelu_exact": lambda x: x * scipy.special.ndtr(x),
    "silu": lambda x: x * scipy.special.expit(x),
}


def normal(shape, dtype="float32", seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(jnp.dtype(dtype))


def random_mask(shape, seed=0):
    """Two random rows of each group of four, in each column."""
    *batch, k, n = shape
    groups = -(-k // 4)
    masks = np.array([[i in pair for i in range(4)] for pair in PAIRS])
    picks = np.random.default_rng([seed, *shape]).integers(6, size=(*batch, groups, n))
    return masks[picks].swapaxes(-1, -2).reshape(*batch, 4 * groups, n)[..., :k, :]


def pruned(shape, dtype="float32", seed=0):
    dense = normal(shape, dtype, seed + 100)
    return np.where(random_mask(shape, seed), dense, np.zeros_like(dense))


def stored_positions(w, dense):
    """Where `w` should store entries, from its dense form. A 2:4 group with too few fills up with its first zeros."""
    if not isinstance(w, SemiSparse):
        return dense != 0
    axis = -1 if w.pattern.transposed else -2
    zero = np.moveaxis(dense == 0, axis, -1)
    groups = np.pad(zero, [(0, 0)] * (zero.ndim - 1) + [(0, -zero.shape[-1] % 4)], constant_values=True)
    ranks = groups.reshape(*zero.shape[:-1], -1, 4).argsort(stable=True).argsort()
    return np.moveaxis((ranks < 2).reshape(groups.shape)[..., : zero.shape[-1]], -1, axis)


def with_nan_padding(w):
    values, live = np.array(w.values), w.pattern.live(w.values.ndim)
    if live is not None:
        values[~np.broadcast_to(live, values.shape)] = np.nan
    return w.with_values(values)


def semi(shape, dtype="float32", seed=0):
    """A 2:4 matrix whose padding would spoil any result that it reached, and its dense form."""
    dense = pruned(shape, dtype, seed)
    return with_nan_padding(SemiSparse.from_dense(dense)), dense


def block_mask(shape, block_shape, density=0.5, seed=0):
    """Random blocks. Where the grid has room, block row and column 1 are empty and 2 are otherwise full."""
    (*batch, k, n), (h, w) = shape, block_shape
    grid = np.random.default_rng([seed, *shape]).random((*batch, -(-k // h), -(-n // w))) < density
    grid[..., -1:, -1:] = True
    for side in grid, grid.mT:
        side[..., 2:3, :] = True
    for side in grid, grid.mT:
        side[..., 1 : min(2, side.shape[-2] - 2), :] = False
    return grid.repeat(h, -2).repeat(w, -1)[..., :k, :n]


def blocky(shape, block_shape, dtype="float32", density=0.5, seed=0):
    dense = normal(shape, dtype, seed + 100)
    return np.where(block_mask(shape, block_shape, density, seed), dense, np.zeros_like(dense))


def block(shape, block_shape=(4, 2), dtype="float32", density=0.5, seed=0):
    """A block matrix with spare blocks, whose padding would spoil any result that it reached, and its dense form.

    NumPy builds it, so the kernels' tests neither depend on the constructors nor wait for them to compile.
    """
    dense = blocky(shape, block_shape, dtype, density, seed)
    (*batch, k, n), (h, w) = shape, block_shape
    grids = block_mask(shape, block_shape, density, seed)[..., ::h, ::w]
    count = int(grids.sum((-2, -1)).max(initial=0)) + 2
    padded = np.full((*batch, grids.shape[-2] * h, grids.shape[-1] * w), np.nan, dense.dtype)
    padded[..., :k, :n] = dense
    values = np.full((*batch, count, h, w), np.nan, dense.dtype)
    sizes = {
        "indices": count,
        "indptr": grids.shape[-2] + 1,
        "indices_t": count,
        "indptr_t": grids.shape[-1] + 1,
    }
    leaves = {name: np.zeros((*batch, size), np.int32) for name, size in sizes.items()}
    leaves["order_t"] = np.tile(np.arange(count, dtype=np.int32), (*batch, 1))
    for i in np.ndindex(*batch):
        rows, columns = np.nonzero(grids[i])
        order, live = np.argsort(columns, kind="stable"), (*i, slice(len(rows)))
        values[live] = padded[i].reshape(grids.shape[-2], h, grids.shape[-1], w)[rows, :, columns]
        leaves["indices"][live], leaves["indices_t"][live], leaves["order_t"][live] = (
            columns,
            rows[order],
            order,
        )
        leaves["indptr"][i][1:], leaves["indptr_t"][i][1:] = (
            grids[i].sum(1).cumsum(),
            grids[i].sum(0).cumsum(),
        )
    pattern = BlockPattern(**leaves, block_shape=block_shape, pad=(-k % h, -n % w))
    return jax.device_put(BlockSparse(values, pattern)), dense


def scattered_mask(shape, density=0.3, seed=0):
    """Random entries. Where there is room, row and column 1 are empty and 2 are otherwise full."""
    return block_mask(shape, (1, 1), density, seed)


def csr_of(mask, dense, spare=2):
    """A CSR matrix whose padding would spoil any result that it reached. NumPy builds it, like `block`."""
    *batch, k, n = mask.shape
    count = int(mask.sum((-2, -1)).max(initial=0)) + spare
    values, indices = np.full((*batch, count), np.nan, dense.dtype), np.zeros((*batch, count), np.int32)
    indptr = np.zeros((*batch, k + 1), np.int32)
    indptr[..., 1:] = mask.sum(-1).cumsum(-1)
    for i in np.ndindex(*batch):
        live = (*i, slice(indptr[i][-1]))
        values[live], indices[live] = dense[i][mask[i]], np.nonzero(mask[i])[1]
    return jax.device_put(CSR(values, CsrPattern(indices=indices, indptr=indptr, columns=n)))


def csr(shape, dtype="float32", density=0.3, seed=0):
    mask, dense = scattered_mask(shape, density, seed), normal(shape, dtype, seed + 100)
    return csr_of(mask, dense), np.where(mask, dense, np.zeros_like(dense))


def csc(shape, *args, **kwargs):
    w, dense = csr((*shape[:-2], shape[-1], shape[-2]), *args, **kwargs)
    return w.mT, dense.mT


def multigraph(cls, shape, edges, seed=0):
    """A CSR or CSC whose edges may repeat, with NaN in its three places of padding."""
    rng, size = np.random.default_rng(seed), (*shape[:-2], edges + 3)
    rows, columns = (rng.integers(0, side, size) for side in shape[-2:])
    made = cls.from_coo(rows, columns, normal(size, seed=seed), shape, count=edges, sum_duplicates=False)
    return made.with_values(np.where(np.arange(edges + 3) < edges, made.values, np.float32("nan")))


@contextlib.contextmanager
def compilations():
    """Lists the programs that XLA is asked for."""
    asked = []
    listener = lambda event, seconds, **about: (
        event.endswith("backend_compile_duration") and asked.append(about)
    )
    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        yield asked
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)


def wide(array):
    with np.errstate(invalid="ignore"):  # signalling NaNs
        return np.asarray(array).astype(np.complex128 if np.iscomplexobj(array) else np.float64)


def assert_product(result, a, b, bias=0.0, activation=None):
    """Allows one rounding to the result's dtype, and the error of a sum in float32 (float64 for that dtype)."""
    a, b, bias = wide(a), wide(b), wide(bias)
    expected = ACTIVATIONS[activation](a @ b + bias)
    assert result.shape == expected.shape
    summing = 16 * jnp.finfo("float64" if result.dtype == "float64" else "float32").eps
    info = jnp.finfo(result.dtype)
    bound = (
        float(info.eps) / 2 * abs(expected)
        + float(info.smallest_subnormal)
        + summing * (abs(a) @ abs(b) + abs(bias))
    )
    wrong = ~(abs(wide(result) - expected) <= bound)
    assert not wrong.any(), f"{wrong.sum()} wrong, first at {np.argwhere(wrong)[0]}"


def assert_sampled(result, a, b, mask):
    """Outside the pattern, the answer itself stands in for the result."""
    dense, exact = np.asarray(result.to_dense()), wide(a) @ wide(b)
    np.testing.assert_array_equal(result.mask(), np.broadcast_to(mask, dense.shape))
    assert_product(np.where(mask, dense, exact.astype(dense.dtype)), a, b)
    live = result.pattern.live(result.values.ndim)
    assert live is None or not wide(result.values)[~np.broadcast_to(live, result.values.shape)].any()


def assert_trees_close(actual, expected, tolerance=1e-5):
    """Relative to the largest entry of each leaf."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for mine, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (mine.shape, mine.dtype) == (theirs.shape, theirs.dtype)
        scale = abs(wide(theirs)).max(initial=0)
        np.testing.assert_allclose(wide(mine), wide(theirs), rtol=0, atol=tolerance * scale, equal_nan=False)


def assert_trees_equal(actual, expected):
    assert_trees_close(actual, expected, tolerance=0)


def as_dense(weight):
    return np.asarray(weight.to_dense() if isinstance(weight, SparseMatrix) else weight)


def assert_same_bits(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for mine, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        if isinstance(theirs, jax.Array) and jnp.issubdtype(theirs.dtype, jax.dtypes.prng_key):
            assert mine.dtype == theirs.dtype
            mine, theirs = jax.random.key_data(mine), jax.random.key_data(theirs)
        assert hasattr(mine, "dtype") == hasattr(theirs, "dtype")
        mine, theirs = np.asarray(mine), np.asarray(theirs)
        assert (mine.shape, mine.dtype, mine.tobytes()) == (theirs.shape, theirs.dtype, theirs.tobytes())


def bitmap_of(mask, dense, spare=2):
    """A bitmap whose padding would spoil any result that it reached. NumPy builds it, from the layout's definition."""
    *batch, k, n = mask.shape
    words, strips, down = -(-k // 16), -(-n // 64), -(-k // 32)
    values = np.full((*batch, int(mask.sum((-2, -1)).max(initial=0)) + spare), np.nan, dense.dtype)
    bits, offsets = np.zeros((*batch, words, n), np.uint16), np.zeros((*batch, strips * down + 1), np.int32)
    for i in np.ndindex(*batch):
        rows, columns = np.nonzero(mask[i])
        order = np.lexsort((rows, columns, rows // 16, columns // 64))
        values[i][: len(rows)] = dense[i][rows, columns][order]
        np.add.at(bits[i], (rows // 16, columns), (1 << rows % 16).astype(np.uint16))
        offsets[i][1:] = np.bincount(columns // 64 * down + rows // 32, minlength=strips * down).cumsum()
    pattern = BitmapPattern(bits=bits, offsets=offsets, pad=-k % 16, capacity=values.shape[-1])
    return jax.device_put(Bitmap(values, pattern))


def bitmap(shape, dtype="float32", density=0.5, seed=0):
    mask = scattered_mask(shape, density, seed)
    dense = np.where(mask, normal(shape, dtype, seed + 100), np.zeros((), jnp.dtype(dtype)))
    return bitmap_of(mask, dense), dense


def paneled(make, count, axis):
    """Returns a maker of the same matrices in panels, as layers hold them."""

    def made(shape, dtype="float32", **options):
        w, dense = make(shape, dtype, **options)
        return with_nan_padding(in_panels(w, count, axis)), dense

    return made
