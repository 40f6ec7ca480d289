// Random 2:4 weights, and the answer to a product with one.
#pragma once

#include "semi/cuda_kernels.h"
#include "support.cuh"

namespace jaxsparse::semi {

struct Weight {
  Buffer values, meta, scales;
  Groups groups;

  const Matmul& in(Matmul& p) const {
    p.values = values.get(), p.meta = static_cast<uint16_t*>(meta.get()), p.groups = groups;
    return p;
  }
};

// With a `group_size`, it has scales so short that they multiply 4-bit and fp8 values exactly.
inline Weight random_weight(const Shape& shape, DType dtype, bool corrupt = false, int group_size = 0) {
  const int bits = bits_of(dtype);
  const int64_t words = shape.meta_offset(shape.matrices), live = int64_t{shape.live_rows(bits)} * shape.n;
  Weight weight = {
      random_numbers(dtype, shape.values_offset(shape.matrices, bits), live, shape.values_offset(1, bits)),
      allocate(2 * words)};
  if (group_size) {
    const int groups = ceil_div(shape.k, group_size);
    const int64_t count = int64_t{shape.matrices} * groups * shape.n;
    float* const scales = static_cast<float*>((weight.scales = allocate(4 * count)).get());
    for_each(count, [=, seed = new_seed()] __device__(int64_t i) {
      scales[i] = (1 + scramble(seed + i) % 15) / 128.0f;
    });
    weight.groups = {scales, groups, Divisor(group_size / kRun)};
  }
  for_each(words,
           [=, meta = static_cast<uint16_t*>(weight.meta.get()), seed = new_seed()] __device__(int64_t i) {
             uint32_t r = scramble(seed + i), word = 0;
             for (int group = 0; group < 4; ++group, r /= 6)
               word |= (0xEDC984 >> r % 6 * 4 & 15) << 4 * group;
             meta[i] = corrupt && r % 2 ? r / 2 : word;
           });
  return weight;
}

// Returns the weight that the j-th value of a column stands for, in the dtype of x.
DEVICE double weight_at(const Matmul& p, int matrix, int j, int column) {
  const int bits = bits_of(p.values_dtype), row = bits == 4 ? j / 16 * 8 + j % 8 : j;
  const int64_t index = p.values_offset(matrix, bits) + int64_t{row} * p.n + column;
  const double value = bits == 4
                           ? int8_t(static_cast<const uint8_t*>(p.values)[index] << (j % 16 < 8 ? 4 : 0)) >> 4
                           : read(p.values, p.values_dtype, index);
  if (!p.groups.scales) return value;
  const float scaled = value * p.groups.row(matrix, 2 * j / kRun, p.n)[column];
  return p.dtype == DType::kBF16 ? float(bf16(scaled)) : float(f16(scaled));
}

// Among every stride-th result.
inline unsigned wrong_results(const Matmul& p, int64_t stride = 1) {
  return count_wrong(int64_t{p.matrices} * p.m * p.n, stride, [=] __device__(int64_t i) -> bool {
    const TileCoord at = {int(i / p.n / p.m), int(i / p.n % p.m), int(i % p.n)};
    Exact exact;
    for (int64_t j = 0; j < p.live_rows(); ++j) {
      const int column =
          j / 2 * 4 + position(p.meta[p.meta_offset(p.stored(at.matrix)) + j / 8 * p.n + at.feature], j % 8);
      if (column >= p.k) continue;
      exact.add(read(p.x, p.dtype, at.row(p) * p.k + column) *
                weight_at(p, p.stored(at.matrix), j, at.feature));
    }
    return exact.differs(p.out, {p.m, p.n}, at);
  });
}

// Counts the faults of a result [matrices, rows, n], which must be NaN in just the columns whose sample is
// not valid.
inline unsigned misplaced_nans(const Matmul& p, const void* result, DType dtype, int64_t rows) {
  return count_misplaced_nans(result, dtype, p.matrices * rows * p.n, [=] __device__(int64_t i) -> bool {
    const auto word = [&](int row) {
      return p.meta[p.sample_offset(p.stored(i / p.n / rows), row) + i % p.n];
    };
    return !is_valid(word(0)) || !is_valid(word(1));
  });
}

inline std::vector<Plan> portable_plans(const Matmul& p) {
  std::vector<Plan> plans;
  if (size_of(p.values_dtype) == 1) {
    for (const TileShape& tile : decoded_tiles()) {
      if (p.dtype != DType::kF8) plans.push_back({Kernel::kDecoded, tile});
    }
    return plans;
  }
  const bool half = size_of(p.dtype) == 2;
  for (const TileShape& tile : half ? stream_tiles() : scalar_tiles()) {
    for (const int warps : {1, 4, 8, 16})
      plans.push_back({half ? Kernel::kStream : Kernel::kScalar, tile, warps});
  }
  if (half) {
    for (const TileShape& tile : tiled_tiles()) plans.push_back({Kernel::kTiled, tile});
  }
  return plans;
}

inline std::vector<Plan> every_plan(const Matmul& p, const Device& device) {
  std::vector<Plan> plans = portable_plans(p);
  if (size_of(p.dtype) > 2 || !device.hopper || !rows_aligned(p)) return plans;
  for (const TileShape& tile : hopper_kernels(p).split_k_tiles) {
    for (const int split_k : {1, 2, 3, 5, 8})
      plans.push_back({Kernel::kSplitK, tile, split_k, 3 + split_k % 2});
  }
  for (const TileShape& tile : hopper_kernels(p).persistent_tiles) {
    for (const bool multicast : {false, true}) {
      for (const int tail_split : {1, 3, kStreamK})
        plans.push_back({Kernel::kPersistent, tile, 1, 0, multicast, tail_split});
    }
  }
  return plans;
}

inline std::string describe(const Plan& plan) {
  constexpr const char* kKernels[] = {"split-k", "persistent", "stream", "tiled", "scalar", "decoded"};
  return format("%s,%d,%d,%d,%d,%d,%d,%d", kKernels[int(plan.kernel)], plan.tile.features, plan.tile.tokens,
                plan.tile.block_k, plan.split_k, plan.stages, plan.multicast, plan.tail_split);
}

}  // namespace jaxsparse::semi
