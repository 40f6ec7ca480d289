"""Packs bitmap matrices in NumPy, so that loading and converting a model waits for no compiler."""

import math
from typing import Any

import numpy as np

from jaxsparse._src.core import native
from jaxsparse._src.core.host_arrays import Rows, bits, empty, host_transpose, in_parallel, pieces
from jaxsparse._src.core.survey import Candidate, Survey, nonzero_bits, objection_to
from jaxsparse._src.formats.bitmap import layout
from jaxsparse._src.formats.bitmap.matrix import Bitmap
from jaxsparse._src.formats.bitmap.pattern import BitmapPattern

# The shares of stored entries between which a bitmap is the fastest form at few tokens. docs/pruning.md has their
# basis.
_LEAST, _MOST = 0.05, 0.7


def candidate(survey: Survey, limit: int, for_speed: bool) -> Candidate | None:
    nse, count = max(survey.counts), layout.words(survey.inputs)
    share = nse / math.prod(survey.shape)
    objection = objection_to("bitmap", share, _MOST, nse)
    if round(share, 2) <= _LEAST or (objection and not (for_speed or survey.must_be_sparse)):
        return None

    def pack(dense: np.ndarray | Rows, mask: np.ndarray) -> Bitmap:
        if survey.axis == -1:
            return _pack(dense, mask, nse).mT
        by_output = Rows.of_transpose(dense[:])
        return _pack(by_output, nonzero_bits(by_output), nse)

    pattern_bytes = 2 * count * survey.outputs + 4 * (math.prod(layout.tile_grid(count, survey.outputs)) + 1)
    return Candidate("bitmap", nse * survey.itemsize + pattern_bytes, pack, objection)


def host_places(pattern: BitmapPattern, part: slice) -> tuple[np.ndarray, np.ndarray]:
    offsets, (k, n), all_words = np.asarray(pattern.offsets), pattern.stored_shape, np.asarray(pattern.bits)
    first = np.searchsorted(offsets, part.start, side="right") - 1
    tiles = first + np.flatnonzero(np.diff(offsets[first : np.searchsorted(offsets, part.stop) + 1]))
    strip, down = np.divmod(tiles[:, None, None], max(1, layout.tile_grid(*all_words.shape)[1]))
    word_rows, columns = np.broadcast_arrays(
        2 * down + np.arange(2)[:, None], layout.STRIP * strip + np.arange(layout.STRIP)
    )
    inside = (word_rows < len(all_words)) & (columns < n)
    word_rows, columns = word_rows[inside], columns[inside]
    found = np.flatnonzero(np.unpackbits(all_words[word_rows, columns].view(np.uint8), bitorder="little"))
    word, bit = np.divmod(found[part.start - offsets[first] : part.stop - offsets[first]], layout.WORD)
    padding = 0, part.stop - part.start - len(word)
    rows = layout.WORD * word_rows[word] + bit
    return np.pad(rows, padding, constant_values=k), np.pad(columns[word], padding, constant_values=n)


def _pack(dense: np.ndarray | Rows, mask: np.ndarray, nse: int) -> Bitmap:
    """Returns the transpose of `dense[out, in]`, which stores the entries in the mask."""
    n, k = dense.shape
    words = np.ascontiguousarray(np.pad(mask, [(0, 0), (0, 1)]) if mask.shape[1] % 2 else mask).view(
        np.uint16
    )
    leaves: dict[str, Any] = {"bits": host_transpose(words)}
    offsets = leaves["offsets"] = layout.host_offsets(leaves["bits"]).astype(np.int32)
    by_strip = offsets[:: layout.tile_grid(layout.words(k), n)[1]]
    values: Any = empty([nse], dense.dtype)
    values[offsets[-1] :] = 0
    read_stored = dense.read_stored if isinstance(dense, Rows) else None

    def fill(rows: slice) -> None:
        source = read_stored(rows)[None] if read_stored else np.ascontiguousarray(dense[rows])
        target = values[None, by_strip[rows.start // layout.STRIP] : by_strip[-(-rows.stop // layout.STRIP)]]
        native.cpu.bitmap_pack_values(bits(source), bool(read_stored), words[rows], bits(target))

    in_parallel(fill, pieces(n, k, layout.STRIP))
    return Bitmap(values, BitmapPattern(**leaves, pad=-k % layout.WORD, capacity=nse))
