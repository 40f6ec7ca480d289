// Copies from global to shared memory, for the portable kernels.
#pragma once

#include "common/ptx_sm80.cuh"

namespace jaxsparse {

// Threads neighbouring threads copy a Rows x Columns box whose corner is `from`, to rows Pitch bytes apart.
// Only `rows` x `columns` of it exist; the rest becomes zero. Aligned rows go by cp.async, so commit and wait
// for them; others go through registers, an element at a time.
template <int Rows, int Columns, int Pitch, int Threads, bool Aligned>
DEVICE void copy_box(char* to, const uint16_t* from, int stride, int rows, int columns) {
  constexpr int kAcross = Columns / 8, kDown = Threads / kAcross;
  const int top = threadIdx.x % Threads / kAcross, column = threadIdx.x % kAcross * 8;
  if (Rows < kDown && top >= Rows) return;
  const uint16_t* source = from + int64_t{top} * stride + column;
  char* target = to + top * Pitch + 2 * column;
  const int valid_rows = column < columns ? rows - top : 0;
#pragma unroll
  for (int row = 0; row < Rows; row += kDown, source += int64_t{kDown} * stride) {
    if constexpr (Aligned) {
      ptx::copy_async(ptx::shared_address(target + row * Pitch), source, row < valid_rows);
    } else {
      *reinterpret_cast<Vector<uint16_t, 8>*>(target + row * Pitch) =
          load<8, false>(source, row < valid_rows ? columns - column : 0);
    }
  }
}

}  // namespace jaxsparse
