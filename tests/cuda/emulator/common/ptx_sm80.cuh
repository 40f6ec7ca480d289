// Stands in for ffi/common/ptx_sm80.cuh.
#pragma once

#include "common/ptx_layouts.cuh"
#include "fragments.h"

namespace jaxsparse::ptx {

inline char* shared_memory() { return emulator::shared(0); }
inline uint32_t shared_address(const void* pointer) {
  return static_cast<const char*>(pointer) - shared_memory();
}
template <typename E>
E load_shared(uint32_t address) {
  return emulator::shared_as<E>(address);
}

template <typename E>
void store_shared(uint32_t address, const E& value) {
  emulator::shared_as<E>(address) = value;
}

inline uint32_t and_xor(uint32_t x, uint32_t mask, uint32_t bits) { return (x & mask) ^ bits; }

inline uint32_t permute(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t result = __byte_perm(low, high, selector);
  for (int i = 0; i < 4; ++i) {
    const uint32_t byte = 0xFFu << 8 * i;
    if (selector >> 4 * i & 8) result = result >> 8 * i & 0x80 ? result | byte : result & ~byte;
  }
  return result;
}

inline uint32_t dot_halves(uint32_t halves, uint32_t factors, uint32_t sum) {
  return sum + (halves & 0xFFFF) * (factors & 0xFF) + (halves >> 16) * (factors >> 8 & 0xFF);
}

inline uint32_t add_from_lane_below(uint32_t mine, int distance) {
  const uint32_t theirs = __shfl_up_sync(~0u, mine, distance);
  return threadIdx.x % 32 < distance ? mine : mine + theirs;
}

inline uint32_t transpose_matrix(uint32_t pair) {
  const emulator::Words* lanes = emulator::exchange({{pair}});
  const int q = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  const auto at = [&](int row) { return uint32_t(lanes[4 * row + q / 2].at[0] >> q % 2 * 16 & 0xFFFF); };
  return at(2 * t) | at(2 * t + 1) << 16;
}

inline float tanh(float x) { return std::tanh(x); }
inline float exp2(float x) { return std::exp2(x); }
inline void prefetch(const void*) {}

inline void copy_async(uint32_t to, const void* from, int bytes) {
  if (!is_aligned(from, 16) || bytes < 0 || bytes > 16) emulator::fail("a misaligned or oversized cp.async");
  auto& target = emulator::shared_as<Vector<char, 16>>(to);
  std::memset(&target, 0xFF, 16);  // it may be overwritten from now on
  emulator::queues().copies.add([=, &target] { std::memcpy(std::memset(&target, 0, 16), from, bytes); });
}

template <bool Once = false>
void copy_async_if(bool wanted, uint32_t to, const void* from) {
  if (wanted) copy_async(to, from, 16);
}

inline void copy_commit() { emulator::queues().copies.commit(); }

template <int Pending>
void copy_wait() {
  emulator::queues().copies.wait(Pending);
}

template <int Count>
void load_matrices(uint32_t (&to)[Count], uint32_t row, bool transposed = false) {
  const emulator::Words* rows = emulator::exchange({{row}});
  const int q = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  for (int i = 0; i < Count; ++i) {
    const auto at = [&](int r, int column) {
      return emulator::shared_as<Vector<uint16_t, 8>>(rows[8 * i + r].at[0]).at[column];
    };
    to[i] = transposed ? at(2 * t, q) | at(2 * t + 1, q) << 16 : at(q, 2 * t) | at(q, 2 * t + 1) << 16;
  }
  __syncwarp();
}

template <int Count>
void load_matrices_transposed(uint32_t (&to)[Count], uint32_t row) {
  load_matrices(to, row, /*transposed=*/true);
}

template <typename T>
void mma_sparse(AccType<T> (&d)[4], const uint32_t (&a)[4], const uint32_t (&b)[4], uint32_t meta,
                int selector) {
  const emulator::Words* lanes = emulator::exchange({{a[0], a[1], a[2], a[3], b[0], b[1], b[2], b[3], meta}});
  emulator::for_each_acc(d, [&](AccType<T>& sum, int row, int column) {
    for (int i = 0; i < 32 / sizeof(T); ++i) {
      sum += emulator::row_element<T>(lanes, 0, row, i) *
             emulator::column_element<T>(lanes, 4, column, emulator::sparse_k<T>(lanes, 8, selector, row, i));
    }
  });
}

inline void mma_sparse(int32_t (&d)[4], const uint32_t (&a)[4], const uint32_t (&b)[4], uint32_t meta) {
  mma_sparse<int8_t>(d, a, b, meta, 0);
}

template <typename T>
void mma(AccType<T> (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  const emulator::Words* lanes = emulator::exchange({{a[0], a[1], a[2], a[3], b0, b1}});
  emulator::for_each_acc(d, [&](AccType<T>& sum, int row, int column) {
    for (int i = 0; i < 16; ++i)
      sum += emulator::row_element<T>(lanes, 0, row, i) * emulator::column_element<T>(lanes, 4, column, i);
  });
}

inline void count_common_bits(uint32_t (&d)[4], const uint32_t (&a)[2], uint32_t b, const uint32_t (&c)[4]) {
  const emulator::Words* lanes = emulator::exchange({{a[0], a[1], b}});
  std::copy_n(c, 4, d);
  emulator::for_each_acc(d, [&](uint32_t& sum, int row, int column) {
    for (int t = 0; t < 4; ++t)
      sum += __popc(lanes[row % 8 * 4 + t].at[row / 8] & lanes[column * 4 + t].at[2]);
  });
}

inline void mma(int32_t (&d)[4], uint32_t a0, uint32_t a1, uint32_t b) { mma<int8_t>(d, {a0, a1}, b, 0); }

}  // namespace jaxsparse::ptx
