// Stands in for ffi/common/wgmma.cuh.
#pragma once

#include <array>

#include "common/ptx_sm80.cuh"

namespace emulator {

// Element (line, k) of an operand in shared memory, where a line is a row of a or a column of b.
template <typename T>
jaxsparse::AccType<T> described(uint64_t descriptor, bool across, int line, int block_k) {
  const uint32_t start = (descriptor & 0x3FFF) * 16, panel = (descriptor >> 16 & 0x3FFF) * 16,
                 group = (descriptor >> 32 & 0x3FFF) * 16;
  const int row_bytes = 256 >> (descriptor >> 62), row = across ? block_k : line,
            byte = (across ? line : block_k) * sizeof(T);
  const uint32_t address =
      start + row / 8 * group + row % 8 * row_bytes + byte / row_bytes * panel + byte % row_bytes;
  return jaxsparse::AccType<T>(shared_as<T>(jaxsparse::ptx::swizzle(address, row_bytes)));
}

// Queues d += a @ b for this lane's accumulators. a(half, i) is the i-th value of its upper or lower row, at
// ks[half][i].
template <typename T, int Count, typename A>
void multiply_later(jaxsparse::AccType<T> (&d)[Count], A a, std::array<std::array<uint8_t, 32>, 2> ks,
                    uint64_t b, bool across) {
  queues().products.add([=, &d] {
    for (int j = 0; j < 2 * 32 / sizeof(T); ++j) {
      const int half = j % 2, i = j / 2;
      const auto value = a(half, i);
      for (int c = 0; c < Count / 2; ++c)
        d[c / 2 * 4 + 2 * half + c % 2] +=
            value * described<T>(b, across, c / 2 * 8 + threadIdx.x % 4 * 2 + c % 2, ks[half][i]);
    }
  });
}

inline int own_row(int half) { return threadIdx.x % 32 / 4 + 8 * half; }
inline int warp_row() { return threadIdx.x / 32 % 4 * 16; }

template <typename T>
auto sparse_ks(const Words* lanes, int meta, int selector) {
  std::array<std::array<uint8_t, 32>, 2> ks;
  for (int j = 0; j < 2 * 32 / sizeof(T); ++j)
    ks[j % 2][j / 2] = sparse_k<T>(lanes, meta, selector, own_row(j % 2), j / 2);
  return ks;
}

inline auto dense_ks() {
  std::array<std::array<uint8_t, 32>, 2> ks;
  for (int j = 0; j < 64; ++j) ks[j % 2][j / 2] = j / 2;
  return ks;
}

// The `a` of multiply_later, from the first four registers that each lane passed.
template <typename T>
auto held_values(const Words* lanes) {
  std::array<std::array<jaxsparse::AccType<T>, 32>, 2> values;
  for (int j = 0; j < 2 * 32 / sizeof(T); ++j)
    values[j % 2][j / 2] = row_element<T>(lanes, 0, own_row(j % 2), j / 2);
  return [values](int half, int i) { return values[half][i]; };
}

inline void must_keep(const uint32_t* held) {
  queues().products.add([held, before = *held] {
    if (*held != before) fail("registers changed under a running wgmma");
  });
}

}  // namespace emulator

namespace jaxsparse::ptx {

inline void wgmma_fence() {}
inline void wgmma_commit() { emulator::queues().products.commit(); }

template <int Pending>
void wgmma_wait() {
  emulator::queues().products.wait(Pending);
  __syncwarp();
}

template <typename S, int Count>
void pin(S (&)[Count]) {}

template <typename T, int Count>
void wgmma_sparse(T, float (&d)[Count], uint64_t a, uint64_t b, uint32_t meta) {
  using namespace emulator;
  const Words* lanes = exchange({{meta}});
  for (int selector = 0; selector < 2; ++selector, a += 16 * 128 / 16, b += 64 / 16) {
    const auto value = [a](int half, int i) { return described<T>(a, true, warp_row() + own_row(half), i); };
    multiply_later<T>(d, value, sparse_ks<T>(lanes, 0, selector), b, false);
  }
}

template <int Selector, typename T, int Count>
void wgmma_sparse(T, AccType<T> (&d)[Count], uint32_t (&a)[4], uint64_t b, uint32_t& meta) {
  using namespace emulator;
  const Words* lanes = exchange({{a[0], a[1], a[2], a[3], meta}});
  multiply_later<T>(d, held_values<T>(lanes), sparse_ks<T>(lanes, 4, Selector), b, false);
  for (const uint32_t* held : {a, a + 1, a + 2, a + 3, &meta}) must_keep(held);
}

template <bool AcrossA, bool AcrossB, typename T, int Count>
void wgmma(T, AccType<T> (&d)[Count], uint64_t a, uint64_t b) {
  using namespace emulator;
  multiply_later<T>(
      d, [a](int half, int i) { return described<T>(a, AcrossA, warp_row() + own_row(half), i); }, dense_ks(),
      b, AcrossB);
}

template <typename T, int Count>
void wgmma_anew(T, float (&d)[Count], uint64_t a, uint64_t b) {
  emulator::queues().products.add([&d] { std::fill_n(d, Count, 0); });
  wgmma<false, false>(T(), d, a, b);
}

template <bool AcrossB, typename T, int Count>
void wgmma(T, AccType<T> (&d)[Count], uint32_t (&a)[4], uint64_t b) {
  using namespace emulator;
  multiply_later<T>(d, held_values<T>(exchange({{a[0], a[1], a[2], a[3]}})), dense_ks(), b, AcrossB);
  for (const uint32_t& held : a) must_keep(&held);
}

}  // namespace jaxsparse::ptx
