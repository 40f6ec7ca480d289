"""Which route a GPU takes for a CSR product, and how our kernels divide it.

Every rule is here. They are fitted on an H100, to benchmarks/time_csr_plans.cu and `benchmarks/csr.py routes`.
"""

import dataclasses
import itertools
import math
from typing import NamedTuple

from jaxsparse._src.core import native

THREADS = 256  # kThreads in ffi/csr/plan.h
MOST_DENSE_BYTES = 1 << 30  # of scratch, for all matrices of a product that runs on a dense copy

_BLOCKS_PER_MULTIPROCESSOR = 4  # that run at once
_SHORT_PATH_TILE, _LONG_PATH_TILE = 224, 1984
_SUBWARP_LANES = 8  # kSubwarpLanes in ffi/csr/plan.h
_SUBWARP_ENTRIES = 64  # a subwarp takes rows of at least this many entries
_LONGEST_ROUNDS = 32  # that a block may spend on a row that was too long for its subwarp
_L2_BYTES = 25e6  # that every multiprocessor can keep at once

_DENSE_OVERHEAD = {2: 7, 4: 12}  # microseconds, by element size

# In each microsecond.
_GATHERED_BYTES = 8.5e6
_STREAMED_BYTES = 2.8e6
_DENSE_FLOPS = {2: 6.5e8, 4: 4.5e7}  # by element size, with every bit of the operands
_SORTED_ENTRIES = 1.5e4


class Plan(NamedTuple):
    """`Plan` in ffi/csr/plan.h."""

    lanes: int
    items_per_thread: int
    subwarp: int = 0

    @property
    def path_tile(self) -> int:
        return THREADS // self.lanes * self.items_per_thread


@dataclasses.dataclass(frozen=True)
class Work:
    """Products of `[rows, columns]` matrices with `[columns, tokens]`, or the sampled products of that size."""

    matrices: int
    rows: int
    columns: int
    nse: int
    tokens: int
    itemsize: int
    multiprocessors: int = dataclasses.field(default_factory=native.multiprocessors)

    @property
    def dense_bytes(self) -> int:
        return self.matrices * self.rows * self.columns * self.itemsize

    def faster_dense(self, sampled: bool, sorts: bool, transposes: bool) -> bool:
        """Whether a dense product beats kernels that may have to sort the pattern or transpose their operands."""
        if self.itemsize not in _DENSE_FLOPS:
            return False
        entries, row_bytes = self.matrices * self.nse, self.tokens * self.itemsize
        gathers = 5 + entries * max(40, row_bytes) * (1.3 if sampled else 1) / _GATHERED_BYTES
        gathers += sorts * (60 + entries / _SORTED_ENTRIES)
        gathers += transposes * (
            4 + 2 * self.matrices * (self.rows + self.columns) * row_bytes / _STREAMED_BYTES
        )
        copy = self.dense_bytes / _STREAMED_BYTES
        product = max(copy, 2 * self.dense_bytes / self.itemsize * self.tokens / _DENSE_FLOPS[self.itemsize])
        return (
            _DENSE_OVERHEAD[self.itemsize]
            + product
            + (4.5e-6 * entries if sampled else copy + 3e-6 * entries)
            < gathers
        )

    def spmm(self) -> Plan:
        return self._in_subwarps() or self.merge_path()

    def merge_path(self, gathered: int = 1) -> Plan:
        """Plans a reduction of rows that it gathers from so many arrays."""
        if self.tokens == 1:
            return self.rowwise()
        # Panels are as wide as lets their part of x stay in L2. If none can, width spares DRAM small reads.
        # An x that nearly fits is not worth a second pass.
        rows = gathered * self.columns
        nearly_fits = self.tokens * self.itemsize * rows <= 1.5 * _L2_BYTES
        fitting = (lanes for lanes in (32, 16, 8) if nearly_fits or 16 * lanes * rows <= _L2_BYTES)
        lanes = self._lanes(next(fitting, 16))
        return self._plan(lanes, -(-self.tokens // (lanes * self._each)))

    def sddmm(self) -> tuple[Plan, int]:
        """Plans an SDDMM, and chooses its planes. Several are worth summing where they bring a wide operand into L2."""
        row_bytes = self.tokens * self.itemsize
        wide = row_bytes * self.columns > 4 * _L2_BYTES and 128 * self.columns <= _L2_BYTES
        planes = min(8, row_bytes // 256) if wide else 1
        return self._plan(self._lanes(8 if row_bytes > 128 else 4), planes), planes

    def rowwise(self) -> Plan:
        """Plans a softmax or an SpMV."""
        steps = self.matrices * (self.rows + self.nse)
        return Plan(1, 3 if steps < 7e4 else 5 if steps < 2e5 else 7 if steps < 6e5 else 15)

    def _in_subwarps(self) -> Plan | None:
        """Plans one launch, if all rows' subwarps run at once, few rows outgrow theirs, and none is very long."""
        lanes, batch = (
            (1, 4) if self.tokens == 1 else (_SUBWARP_LANES, _SUBWARP_LANES)
        )  # of a group, in a round
        panels = self.matrices * -(-self.tokens // (lanes * self._each))
        if self.columns > _LONGEST_ROUNDS * THREADS // lanes * batch:
            return None
        for subwarp, rounds in itertools.product((32, 16, 8, 4), (4, 8) if lanes == 1 else (4, 8, 16)):
            resident = panels * -(-self.rows * subwarp // THREADS) <= self._resident_blocks
            if resident and subwarp // lanes * batch * rounds >= max(
                _SUBWARP_ENTRIES, 2 * self.nse / self.rows
            ):
                return Plan(lanes, batch * rounds, subwarp)
        return None

    @property
    def _resident_blocks(self) -> int:
        return _BLOCKS_PER_MULTIPROCESSOR * self.multiprocessors

    @property
    def _each(self) -> int:
        """The tokens that a lane takes at once."""
        whole = 16 // self.itemsize
        return min(4, whole) if self.tokens % whole else whole

    def _lanes(self, most: int) -> int:
        return min(most, 1 << (-(-self.tokens // self._each) - 1).bit_length())

    def _plan(self, lanes: int, passes: int) -> Plan:
        """Sizes merge-path tiles to fill the GPU a whole number of times.

        Items per thread are one short of a multiple of 4.
        """
        steps = self.matrices * passes * (self.rows + self.nse)
        path_tile = steps / self._resident_blocks / math.ceil(steps / self._resident_blocks / _LONG_PATH_TILE)
        items_per_thread = math.ceil(max(path_tile, _SHORT_PATH_TILE) * lanes / THREADS)
        return Plan(lanes, items_per_thread | 3 if items_per_thread > 1 else 1)
