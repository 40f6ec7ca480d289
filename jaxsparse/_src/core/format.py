"""The `Format` record, which answers everything that the rest of the library asks of a storage format."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxsparse._src.core.kernels import Grouping, Kernels, Product, RaggedKernels
from jaxsparse._src.core.pattern import Pattern
from jaxsparse._src.core.survey import Candidate, Survey

Matrix = Any  # a `SparseMatrix`, whose module builds on this one
Shape = tuple[int, int]


class Variant(NamedTuple):
    """One of a format's matrix classes. Most formats have one, and CSR has `CSR` and `CSC`."""

    cls: Any
    # convert(matrix, **options) takes a matrix of any format. It is None if `asarray` does not offer this one.
    convert: Callable[..., Matrix] | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Format:
    """Each format builds one of these in its own folder, and `formats/registry.py` lists them."""

    # Names and classes.

    name: str  # as in `Pattern.format`, which files and checkpoints record
    variants: Mapping[str, Variant]  # by the name that `asarray` takes
    variant_of: Callable[[Any], str]  # gives that name for a pattern
    # describe(pattern) names a pattern's format for users, where that name does not do.
    describe: Callable[[Any], str] | None = None

    # kernels(pattern, product, platform) gives ours for "cpu" or "cuda", and the XLA reference for None.
    kernels: Callable[[Any, Product, str | None], Kernels]
    # ragged_kernels(pattern, product, platform, grouping) may spare a ragged product the loop over those.
    ragged_kernels: Callable[[Any, Product, str, Grouping], RaggedKernels] | None = None

    # Conversion.

    options: tuple[str, ...] = ()  # the keywords of `from_dense` and `asarray`
    required_options: tuple[str, ...] = ()
    capacity_option: str | None = None  # the keyword that fixes how much is stored
    # layout_options(pattern) gives the other keywords, with the values that reproduce this pattern's layout.
    layout_options: Callable[[Any], dict[str, Any]] = lambda pattern: {}
    # compress_like(dense, pattern) stores all of `dense` with that pattern's settings, or raises `ValueError`.
    compress_like: Callable[[jax.Array, Any], Matrix]
    # common_options(patterns) gives the keywords with which `asarray` may bring unlike matrices into this format.
    common_options: Callable[[Sequence[Any]], dict[str, Any] | None] = lambda patterns: None
    # standard_layout(pattern) gives "csr", "csc" or "bsr" if SciPy and torch store the same lists.
    standard_layout: Callable[[Any], str | None] = lambda pattern: None
    # Whether a dense copy is only a few times larger, so that conversions may go through one.
    expands_cheaply: bool = False
    # look_up(matrix, pattern) may give the matrix's values at a pattern of this format, by a faster way.
    look_up: Callable[[Matrix, Any], jax.Array | None] = lambda matrix, pattern: None
    # in_stack(pattern, stack, layer) may give a pattern with which a product reads this layer of the stack in place.
    in_stack: Callable[[Any, Matrix, jax.Array], Pattern] | None = None
    # coded(pattern, codes, scale, group_size) may give a pattern with which a product reads these codes, and scales
    # for groups of rows, in place of the values that they stand for.
    coded: Callable[[Any, jax.Array, jax.Array, int], Pattern] | None = None
    # panels(values, pattern, count, axis) splits a stored matrix into a stack, if its leaves cannot be sharded.
    panels: Callable[[jax.Array, Any, int, int], Matrix] | None = None

    # Pruning and new layers.

    # prune(w, structure, amount, scores) gives the pruned matrix, or None for a structure that it does not store.
    prune: Callable[[jax.Array, Any, Any, jax.Array | None], Matrix | None] = lambda *arguments: None
    # random_pattern(key, shape, layer, **options) draws a layer's first pattern. Errors name `layer`.
    random_pattern: Callable[..., Pattern]

    # Packing on the host, in NumPy.

    # candidate(survey, limit, for_speed) gives its size in bytes, whether it pays, and its packer. It gives None if
    # the format cannot hold the matrices, and may do so if it cannot beat `limit` bytes.
    candidate: Callable[[Survey, int, bool], Candidate | None]
    # dense_from(pattern) gives the tokens from which a dense product is faster on a GPU, if there is such a count.
    dense_from: Callable[[Any], int | None] = lambda pattern: None
    # pack_streamed(dense) packs `[out, in]` in one pass, with no survey, if this format is plainly the best.
    pack_streamed: Callable[[Any], Matrix | None] = lambda dense: None
    # host_places(pattern, part) gives the stored rows and columns of `values[part]`. Padding lies outside the matrix.
    host_places: Callable[[Any, slice], tuple[np.ndarray, np.ndarray]]

    # decode(fields, stored_shape, node) rebuilds a pattern from its leaves and its node in one of our files.
    decode: Callable[[dict[str, Any], Shape, Mapping[str, Any]], Pattern]


FORMATS: dict[str, Format] = {}  # by name, in the order of `formats/registry.py`, which fills it


def format_of(pattern: Pattern) -> Format:
    return FORMATS[pattern.format]


def matrix_class(pattern: Pattern) -> Any:
    format = FORMATS[pattern.format]
    return format.variants[format.variant_of(pattern)].cls


def wrap(values: Any, pattern: Pattern) -> Matrix:
    """Returns the matrix with these values at this pattern. Raises `TypeError` if they do not fit together."""
    return matrix_class(pattern)(values, pattern)


def unchecked(values: Any, pattern: Pattern) -> Matrix:
    """Works like `wrap`, but sooner, on leaves that are known to fit together."""
    return matrix_class(pattern)._unflatten(None, (values, pattern))


def format_name(pattern: Pattern) -> str:
    """Names a pattern's format for users, as in "2:4" or "block 16x16"."""
    if describe := format_of(pattern).describe:
        return describe(pattern)
    name, block_shape = format_of(pattern).variant_of(pattern), pattern.arguments().get("block_shape")
    return name if block_shape is None else "{} {}x{}".format(name, *block_shape)
