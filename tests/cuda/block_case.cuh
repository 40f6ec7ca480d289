// Random block patterns and weights, and the answers to products with them.
#pragma once

#include "block/cuda_kernels.h"
#include "support.cuh"

namespace jaxsparse::block {

struct Pattern {
  Buffer indptr, indices, order;
  Walk walk;
};

// Line 1 is empty and line 2 full. Blocks lie in values backwards if `ordered`, and two spare ones follow
// them.
inline Pattern random_pattern(int patterns, int sharers, int lines, int crossing_lines, double density,
                              bool ordered, bool extremes = true) {
  std::vector<std::vector<int32_t>> lists(patterns);
  std::vector<int32_t> indptr, indices, order;
  size_t blocks = 0;
  for (auto& list : lists) {
    const uint64_t seed = new_seed();
    indptr.push_back(0);
    for (int line = 0; line < lines; ++line) {
      const double chance = !extremes || line > 2    ? density
                            : line == 1 && lines > 2 ? 0
                            : line == 2 || lines < 3 ? 1
                                                     : density;
      for (int i = 0; i < crossing_lines; ++i) {
        if (scramble(seed + int64_t{line} * crossing_lines + i) < chance * 0x1p32) list.push_back(i);
      }
      indptr.push_back(list.size());
    }
    blocks = std::max(blocks, list.size() + 2);
  }
  for (const auto& list : lists) {
    for (size_t i = 0; i < blocks; ++i)
      indices.push_back(i < list.size() ? list[i] : 0),
          order.push_back(i < list.size() ? list.size() - 1 - i : i);
  }
  Pattern pattern = {upload(indptr), upload(indices), upload(order)};
  const auto data = [](const Buffer& buffer) { return static_cast<const int32_t*>(buffer.get()); };
  pattern.walk = {data(pattern.indptr),
                  data(pattern.indices),
                  ordered ? data(pattern.order) : nullptr,
                  lines,
                  crossing_lines,
                  int(blocks),
                  Divisor(sharers)};
  return pattern;
}

// Lists of the same sizes, with numbers near the valid ones or anywhere.
inline Pattern corrupted(const Walk& walk, int patterns) {
  const auto noise = [&](int count) {
    std::vector<int32_t> numbers(patterns * count);
    const uint64_t seed = new_seed();
    for (size_t i = 0; i < numbers.size(); ++i) {
      const uint32_t r = scramble(seed + i);
      numbers[i] = r % 4 ? r / 4 % (walk.blocks + 4) - 2 : r;
    }
    return upload(numbers);
  };
  Pattern pattern = {noise(walk.lines + 1), noise(walk.blocks), noise(walk.blocks), walk};
  pattern.walk.indptr = static_cast<int32_t*>(pattern.indptr.get());
  pattern.walk.indices = static_cast<int32_t*>(pattern.indices.get());
  if (walk.order) pattern.walk.order = static_cast<int32_t*>(pattern.order.get());
  return pattern;
}

// Makes random values, with junk in spare blocks and in overhang.
inline Buffer random_values(const Matmul& p) {
  const int64_t count = p.block_offset(p.matrices, 0), size = p.block_k * p.width;
  Buffer values = allocate(count * size_of(p.values_dtype));
  for_each(count, [=, data = values.get(), seed = new_seed()] __device__(int64_t e) {
    const int matrix = e / size / p.walk.blocks, i = e / size % p.walk.blocks,
              column = p.walk.line_of(matrix, i), within = e % size;
    const int d = p.k_last ? within % p.block_k : within / p.width,
              f = p.k_last ? within / p.block_k : within % p.width;
    const bool live =
        column < p.walk.lines && d < p.live_k(p.walk.crossing(matrix, i)) && f < p.live_width(column);
    write_random(data, p.values_dtype, p.block_offset(matrix, p.walk.stored(matrix, i)) + within, seed,
                 !live);
  });
  return values;
}

// Among every stride-th result.
inline unsigned wrong_results(const Matmul& p, int64_t stride = 1) {
  return count_wrong(int64_t{p.matrices} * p.m * p.n, stride, [=] __device__(int64_t e) -> bool {
    const TileCoord at = {int(e / p.n / p.m), int(e / p.n % p.m), int(e % p.n)};
    const int column = at.feature / p.width, f = at.feature % p.width;
    Exact exact;
    for (int i = p.walk.start(at.matrix, column); i < p.walk.start(at.matrix, column + 1); ++i) {
      const int row = p.walk.crossing(at.matrix, i);
      const int64_t block = p.block_offset(at.matrix, p.walk.stored(at.matrix, i));
      for (int d = 0; d < p.live_k(row); ++d) {
        exact.add(read(p.x, p.dtype, p.x_extent().offset({at.matrix, at.token, row * p.block_k + d})) *
                  read(p.values, p.values_dtype, block + (p.k_last ? f * p.block_k + d : d * p.width + f)));
      }
    }
    return exact.differs(p.out, p.y_extent(), at);
  });
}

inline unsigned wrong_results(const Sampled& p, int64_t stride = 1) {
  const int64_t size = p.height * p.width;
  return count_wrong(size * p.matrices * p.walk.blocks, stride, [=] __device__(int64_t e) -> bool {
    const int matrix = e / size / p.walk.blocks, row = e % size / p.width, column = e % p.width;
    const Sampled::Block block = p.block(matrix, e / size % p.walk.blocks);
    Exact exact;
    for (int token = 0; token < p.m && row < block.rows && column < block.columns; ++token) {
      exact.add(read(p.a, p.dtype, p.a_extent().offset({matrix, token, block.row + row})) *
                read(p.b, p.dtype, p.b_extent().offset({matrix, token, block.column + column})));
    }
    return exact.differs(p.output(block), {p.height, p.width}, {0, row, column});
  });
}

inline std::string describe(const Plan& plan) {
  constexpr const char* kKernels[] = {"persistent", "split-k", "segments", "tiled", "general"};
  return format("%s,%d,%d,%d,%d,%d,%d", kKernels[int(plan.kernel)], plan.tile.features, plan.tile.tokens,
                plan.tile.block_k, plan.split_k, plan.stages, plan.multicast);
}

}  // namespace jaxsparse::block
