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
      ptx::copy_async(ptx::shared_address(target + row * Pitch), source, row < valid_rows ? 16 : 0);
    } else {
      *reinterpret_cast<Vector<uint16_t, 8>*>(target + row * Pitch) =
          load<8, false>(source, row < valid_rows ? columns - column : 0);
    }
  }
}

// Fills 16 bytes of shared memory from the first `bytes` at `from`, which may be none or more, and with
// zeros.
DEVICE void copy_piece(char* to, const char* from, int bytes, bool aligned) {
  if (aligned) return ptx::copy_async(ptx::shared_address(to), from, max(0, min(bytes, 16)));
#pragma unroll 1
  for (int word = 0; word < 16; word += 4)
    *reinterpret_cast<uint32_t*>(to + word) = load<4, false>(from + word, bytes - word).words[0];
}

// Works like copy_box, but in bytes, for any element and any edge. `aligned` promises rows that start on 16
// bytes.
template <int Rows, int Bytes, int Pitch, int Threads>
DEVICE void copy_bytes(char* to, const void* from, int64_t stride, int rows, int bytes, bool aligned) {
  constexpr int kAcross = Bytes / 16, kDown = Threads / kAcross;
  static_assert(Threads % kAcross == 0);
  const int column = threadIdx.x % kAcross * 16;
#pragma unroll 4
  for (int row = threadIdx.x % Threads / kAcross; row < Rows; row += kDown) {
    copy_piece(to + row * Pitch + column, static_cast<const char*>(from) + row * stride + column,
               row < rows ? bytes - column : 0, aligned);
  }
}

// The whole block calls this. It runs use(stage, step) on each step, while fill(stage, step) copies the next
// ones into a pipeline of stages. Shared memory is free again when it returns.
template <int Stages, typename Fill, typename Use>
DEVICE void pipelined(int steps, Fill fill, Use use) {
#pragma unroll 1
  for (int step = 1 - Stages; step < steps; ++step) {
    if (step >= 0) {
      ptx::copy_wait<Stages - 2>();
      __syncthreads();  // this step's stage has arrived, and the last step's is free
    }
    const int ahead = step + Stages - 1;
    if (ahead < steps) fill(ahead % Stages, ahead);
    ptx::copy_commit();
    if (step >= 0) use(step % Stages, step);
  }
  __syncthreads();
}

}  // namespace jaxsparse
