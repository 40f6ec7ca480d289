// 16 x 16 squares of a dense 16-bit operand, from shared memory into the fragments of mma.
#pragma once

#include "common/ptx_sm80.cuh"

namespace jaxsparse::block {

// `corner` is the square's address, and its rows run along the depth or across it. The result serves as the
// first operand; registers j and j + 2 serve as the second, for its j-th eight.
DEVICE void load_square(uint32_t (&to)[4], uint32_t corner, int pitch, bool along_depth) {
  const int lane = threadIdx.x % 32;
  if (along_depth) return ptx::load_matrices(to, corner + lane % 16 * pitch + lane / 16 * 16);
  ptx::load_matrices_transposed(to, corner + (lane / 16 * 8 + lane % 8) * pitch + lane / 8 % 2 * 16);
}

}  // namespace jaxsparse::block
