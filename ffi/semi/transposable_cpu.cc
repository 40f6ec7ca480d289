// Packs matrices both ways on the CPU, compiled once per instruction set. A task takes a square of 64, so
// that both packings are written in whole cache lines. Each lane of a vector chooses for one tile.
#include "common/isa.h"
#include "semi/cpu_kernels.h"

namespace jaxsparse::semi {
namespace {

constexpr int kSide = 64, kTiles = kSide / 4;
constexpr int kLanes = kCompiledIsa == Isa::kAvx512 ? 16 : kCompiledIsa == Isa::kAvx2 ? 8 : 4;
constexpr TileCodes kCodes;

using Lanes = uint32_t __attribute__((vector_size(4 * kLanes)));

// One packing's part of a square. Its lines are the square's columns in the first, and rows in the second.
template <typename Bits>
struct Packing {
  Bits* values;
  uint16_t* meta;
  int64_t stride;

  Packing(void* all_values, uint16_t* all_meta, int64_t offset, int64_t width, int block_k, int line)
      : values(static_cast<Bits*>(all_values) + (offset + block_k * width) / 2 + line),
        meta(all_meta + (offset + block_k * width) / 16 + line),
        stride(width) {}

  // Calls fn(stored value, its position along the line, line).
  template <typename Fn>
  void for_each(int block_k, int lines, Fn fn) const {
    for (int row = 0; row < block_k / 2; ++row) {
      const uint16_t* const words = meta + row / 8 * stride;
      Bits* const stored = values + row * stride;
      for (int line = 0; line < lines; ++line)
        fn(stored[line], row / 2 * 4 + position(words[line], row % 8), line);
    }
  }

  // code(group, line) has the group's code in its lowest bits.
  template <typename Code>
  void set_meta(int block_k, int lines, Code code) const {
    for (int word = 0; word < block_k / 16; ++word) {
      for (int line = 0; line < lines; ++line) {
        uint16_t codes = 0;
        for (int i = 0; i < 4; ++i) codes |= (code(4 * word + i, line) & 15) << 4 * i;
        meta[word * stride + line] = codes;
      }
    }
  }
};

template <typename Format, typename Bits>
void choose(const Bits (&square)[kSide][kSide], int height, int width, uint32_t (&codes)[kTiles][kTiles]) {
  for (int down = 0; down < height / 4; ++down) {
    for (int across = 0; across < width / 4; across += kLanes) {
      uint32_t sizes[16][kLanes];
      for (int row = 0; row < 4; ++row) {
        const Bits* const from = square[4 * down + row] + 4 * across;
        for (int lane = 0; lane < kLanes; ++lane) {
          for (int i = 0; i < 4; ++i) sizes[4 * row + i][lane] = Format::of(from[4 * lane + i]);
        }
      }
      Lanes keys[16];
      __builtin_memcpy(keys, sizes, sizeof keys);
      Format::to_keys(keys);
      const Lanes tags = best_tag(keys);
      for (int lane = 0; lane < kLanes; ++lane) codes[down][across + lane] = kCodes.at[tags[lane]];
    }
  }
}

template <typename Format, typename Bits>
void pack_square(const Transposable& p, int matrix, int top, int left) {
  const int height = least(kSide, p.k - top), width = least(kSide, p.n - left);
  const int64_t offset = p.dense_offset(matrix);
  const Packing<Bits> first(p.values, p.meta, offset, p.n, top, left),
      second(p.values_t, p.meta_t, offset, p.k, left, top);
  Bits square[kSide][kSide] = {};
  if (p.dense) {
    const Bits* const dense = static_cast<const Bits*>(p.dense) + offset + int64_t{top} * p.n + left;
    for (int64_t row = 0; row < height; ++row)
      __builtin_memcpy(square[row], dense + row * p.n, width * sizeof(Bits));
    uint32_t codes[kTiles][kTiles];
    choose<Format>(square, height, width, codes);
    first.set_meta(height, width,
                   [&](int group, int column) { return codes[group][column / 4] >> column % 4 * 8; });
    second.set_meta(width, height,
                    [&](int group, int row) { return codes[row / 4][group] >> (row % 4 * 8 + 4); });
    first.for_each(height, width, [&](Bits& stored, int row, int column) { stored = square[row][column]; });
  } else {
    first.for_each(height, width, [&](Bits stored, int row, int column) { square[row][column] = stored; });
  }
  second.for_each(width, height, [&](Bits& stored, int column, int row) { stored = square[row][column]; });
}

void transposable(const Transposable& p, Workers& workers) {
  const auto pack = p.dtype == DType::kBF16  ? pack_square<Magnitude<8, 7>, uint16_t>
                    : p.dtype == DType::kF16 ? pack_square<Magnitude<5, 10>, uint16_t>
                    : p.dtype == DType::kF32 ? pack_square<MagnitudeF32, uint32_t>
                                             : pack_square<MagnitudeF64, uint64_t>;
  const int64_t down = ceil_div(p.k, kSide), across = ceil_div(p.n, kSide);
  workers.for_each(p.matrices * down * across, 4.0 * p.dense_offset(p.matrices), [&](int64_t task) {
    pack(p, task / across / down, task / across % down * kSide, task % across * kSide);
  });
}

}  // namespace
}  // namespace jaxsparse::semi

template <>
const jaxsparse::semi::CpuTransposable&
jaxsparse::kernels_for<jaxsparse::semi::CpuTransposable, jaxsparse::kCompiledIsa>() {
  static constexpr semi::CpuTransposable kernels = {semi::transposable};
  return kernels;
}
