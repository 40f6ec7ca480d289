// Reading the operands of tensor-core instructions out of a warp's registers.
#pragma once

#include "common/elements.cuh"

namespace emulator {

// The i-th element of a register, which may be of any type that tensor cores take.
template <typename T>
jaxsparse::AccType<T> element(uint32_t word, int i) {
  T x;
  word >>= 8 * sizeof(T) * i;
  std::memcpy(static_cast<void*>(&x), &word, sizeof x);
  return jaxsparse::AccType<T>(x);
}

// Element i of one row of a first operand, whose registers each lane passed from `first` on. Lane 4q + t
// holds 4 bytes of row q, the same of row q + 8, and then of both again 16 bytes on.
template <typename T>
jaxsparse::AccType<T> row_element(const Words* lanes, int first, int row, int i) {
  const int byte = i * sizeof(T);
  return element<T>(lanes[row % 8 * 4 + byte % 16 / 4].at[first + row / 8 + byte / 16 * 2],
                    byte % 4 / sizeof(T));
}

// Element i of one column of a second operand. Lane 4q + t holds 4 bytes of each 16 of column q.
template <typename T>
jaxsparse::AccType<T> column_element(const Words* lanes, int first, int column, int i) {
  const int byte = i * sizeof(T);
  return element<T>(lanes[column * 4 + byte % 16 / 4].at[first + byte / 16], byte % 4 / sizeof(T));
}

// The k of the i-th stored value of a row, by the codes that each lane passed in register `meta`.
template <typename T>
int sparse_k(const Words* lanes, int meta, int selector, int row, int i) {
  const int q = row % 8, word = i / 8;
  const uint32_t codes = sizeof(T) == 2 ? lanes[4 * q + 2 * selector + word].at[meta] >> row / 8 * 16
                                        : lanes[4 * q + row / 8 + word / 2 * 2].at[meta] >> word % 2 * 16;
  return i / 2 * 4 + (codes >> i % 8 * 2 & 3);
}

// Calls fn(sum, row, column) on this lane's four sums of a 16 x 8 result.
template <typename S, typename Fn>
void for_each_acc(S* acc, Fn fn) {
  for (int i = 0; i < 4; ++i) fn(acc[i], threadIdx.x % 32 / 4 + i / 2 * 8, threadIdx.x % 4 * 2 + i % 2);
}

}  // namespace emulator
