// Pack, gather and expand on the CPU, compiled once per instruction set. A task takes one word of codes (16
// rows). The loops over features have no branches, so the compiler vectorises them.
#include <cstring>

#include "common/isa.h"
#include "semi/cpu_kernels.h"

namespace jaxsparse::semi {
namespace {

constexpr int kStrip = 1024;  // features at a time, so that a group's rows stay in L1

template <typename Bits>
void select_group(const Bits* const (&rows)[4], int group, int count, uint16_t* __restrict meta) {
  const Bits *a = rows[0], *b = rows[1], *c = rows[2], *d = rows[3];
  for (int f = 0; f < count; ++f) meta[f] |= largest_two(a[f], b[f], c[f], d[f]) << 4 * group;
}

template <typename Bits>
void gather_row(const Bits* const (&rows)[4], const uint16_t* meta, int row, int count, Bits* __restrict to) {
  const Bits *a = rows[0], *b = rows[1], *c = rows[2], *d = rows[3];
  for (int f = 0; f < count; ++f) to[f] = pick(a[f], b[f], c[f], d[f], position(meta[f], row));
}

template <typename Bits>
void expand_row(const Bits* first, const Bits* second, const uint16_t* meta, int row, int count,
                Bits* __restrict to) {
  for (int f = 0; f < count; ++f) to[f] = entry(first[f], second[f], meta[f] >> row / 4 * 4, row % 4);
}

template <typename Bits>
void convert_strip(const Convert& p, int matrix, int word, int feature, int count) {
  static constexpr Bits kZeros[kStrip] = {};  // stands in for rows of padding
  const int64_t n = p.n;
  const int dense_rows = p.k - 16 * word, live_rows = p.live_rows() - 8 * word;
  Bits* dense = static_cast<Bits*>(p.dense) + p.dense_offset(matrix) + 16 * word * n + feature;
  Bits* values = static_cast<Bits*>(p.values) + p.values_offset(matrix) + 8 * word * n + feature;
  uint16_t* meta = p.meta + p.meta_offset(matrix) + word * n + feature;

  if (p.conversion == Conversion::kExpand) {
    const auto stored = [&](int i) -> const Bits* { return i < live_rows ? values + i * n : kZeros; };
    for (int i = 0; i < 16 && i < dense_rows; ++i) {
      expand_row(stored(i / 4 * 2), stored(i / 4 * 2 + 1), meta, i, count, dense + i * n);
    }
    return;
  }
  const auto row = [&](int i) -> const Bits* { return i < dense_rows ? dense + i * n : kZeros; };
  if (p.conversion == Conversion::kPack) std::memset(meta, 0, count * sizeof *meta);
  for (int group = 0; group < 4; ++group) {
    const Bits* const rows[] = {row(4 * group), row(4 * group + 1), row(4 * group + 2), row(4 * group + 3)};
    if (p.conversion == Conversion::kPack) select_group(rows, group, count, meta);
    for (int i = 2 * group; i < 2 * group + 2; ++i) {
      if (i < live_rows) {
        gather_row(rows, meta, i, count, values + i * n);
      } else {
        std::memset(values + i * n, 0, count * sizeof(Bits));
      }
    }
  }
}

void convert(const Convert& p, Workers& workers) {
  with_bits(p.element_size, [&](auto bits) {
    workers.for_each(int64_t{p.matrices} * p.words(), p.dense_offset(p.matrices), [&](int64_t task) {
      for (int f = 0; f < p.n; f += kStrip) {
        convert_strip<decltype(bits)>(p, task / p.words(), task % p.words(), f,
                                      p.n - f < kStrip ? p.n - f : kStrip);
      }
    });
  });
}

}  // namespace
}  // namespace jaxsparse::semi

template <>
const jaxsparse::semi::CpuConvert&
jaxsparse::kernels_for<jaxsparse::semi::CpuConvert, jaxsparse::kCompiledIsa>() {
  static constexpr semi::CpuConvert kernels = {semi::convert};
  return kernels;
}
