// The sampled block product on the CPU, compiled once per instruction set. Takes any shape and any indices.
// Both operands lie in panels, so each entry is a dot product of two contiguous rows of tokens.
#include "block/cpu_kernels.h"
#include "common/simd_epilogue.h"
#include "common/simd_inputs.h"

namespace jaxsparse::block {
namespace {

template <typename Real>
class Dots {
  static constexpr int kWidth = kLanes<Real>, kTile = 32;  // the side of the part of a block that stays in L1
  static constexpr int kRows = 3, kColumns = least(4, kWidth);  // of the dot products that run together

 public:
  Dots(const Sampled& p, void* a, void* b)
      : p_(p),
        a_(aligned<Real>(a)),
        b_(aligned<Real>(b)),
        panel_(least(128, round_up(p.m, kWidth))),
        panels_(ceil_div(p.m, panel_)) {}

  void run(Workers& workers) const {
    copy_panels(a_, rows(p_.k), panel_, {p_.a_extent(), p_.a, p_.dtype, p_.matrices}, workers);
    copy_panels(b_, rows(p_.n), panel_, {p_.b_extent(), p_.b, p_.dtype, p_.matrices}, workers);
    const int64_t across = ceil_div(p_.width, kTile), tiles = across * ceil_div(p_.height, kTile);
    const int64_t all = tiles * p_.matrices * p_.walk.blocks;
    const int64_t run = ceil_div(kTile * kTile, least(kTile, p_.height) * least(kTile, p_.width));
    const double work = double(all) / run * kTile * kTile * ceil_div(p_.m, kWidth);
    workers.for_each(ceil_div(all, run), work, [&](int64_t task) {
      for (int64_t i = task * run; i < least(all, (task + 1) * run); ++i) {
        const int matrix = i / tiles / p_.walk.blocks;
        sample_tile(matrix, p_.block(matrix, i / tiles % p_.walk.blocks), i % tiles / across * kTile,
                    i % across * kTile);
      }
    });
  }

 private:
  // The spare rows let a tile at the edge read whole groups.
  static int rows(int features) { return round_up(features, 16) + 16; }

  // Adds the dot products of Rows rows of a with `count` of b, at most a vector of them.
  template <int Rows>
  void multiply(const Real* a, const Real* b, int tokens, int count, Simd<Real> (*acc)[kTile / kWidth],
                int vector) const {
    Square<Real> dots[Rows];
    for (int c = 0; c < kWidth; c += kColumns, b += kColumns * panel_) {
      Simd<Real> held[Rows * kColumns] = {};
      for (int t = 0; t < (c < count ? tokens : 0); t += kWidth) {
#pragma GCC unroll 16
        for (int j = 0; j < Rows * kColumns; ++j)
          held[j] += load<Real>(a + j % Rows * panel_ + t) * load<Real>(b + j / Rows * panel_ + t);
      }
#pragma GCC unroll 16
      for (int j = 0; j < Rows * kColumns; ++j) dots[j % Rows][c + j / Rows] = held[j];
    }
    for (int r = 0; r < Rows; ++r) acc[r][vector] += keep_first<Real>(sum_each<Real>(dots[r]), count);
  }

  void sample_tile(int matrix, const Sampled::Block& block, int top, int left) const {
    const int height = least(kTile, p_.height - top), width = least(kTile, p_.width - left);
    const int live_rows = least(height, block.rows - top), live_columns = least(width, block.columns - left);
    Simd<Real> acc[kTile][kTile / kWidth];
    std::memset(acc, 0, height * sizeof acc[0]);
    for (int i = 0; i < panels_ && live_rows > 0 && live_columns > 0; ++i) {
      const int64_t panel = int64_t{matrix} * panels_ + i;
      const Real* a = a_ + (panel * rows(p_.k) + block.row + top) * panel_;
      const Real* b = b_ + (panel * rows(p_.n) + block.column + left) * panel_;
      for (int r = 0; r < live_rows; r += kRows) {
        with_count<kRows>(live_rows - r, [&](auto together) {
          for (int c = 0; c < live_columns; c += kWidth) {
            multiply<together>(a + r * panel_, b + c * panel_, least(panel_, p_.m - i * panel_),
                               live_columns - c, acc + r, c / kWidth);
          }
        });
      }
    }
    for (int r = 0; r < height; ++r) {
      for (int c = 0; c < width; c += kWidth) {
        store<Real>(p_.values, p_.values_dtype, block.offset + int64_t{top + r} * p_.width + left + c, 1,
                    width - c, acc[r][c / kWidth]);
      }
    }
  }

  const Sampled& p_;
  Real *const a_, *const b_;  // [matrix][panel][rows][panel_]
  const int panel_, panels_;
};

void sampled(const Sampled& p, void* a, void* b, Workers& workers) {
  with_acc(p.dtype, [&](auto sum) { Dots<decltype(sum)>(p, a, b).run(workers); });
}

}  // namespace
}  // namespace jaxsparse::block

template <>
const jaxsparse::block::CpuSampled&
jaxsparse::kernels_for<jaxsparse::block::CpuSampled, jaxsparse::kCompiledIsa>() {
  static constexpr block::CpuSampled kernels = {block::sampled};
  return kernels;
}
