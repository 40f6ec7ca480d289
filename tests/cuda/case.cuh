// A random 2:4 product in device memory and a plain kernel that checks its result, for programs that run the
// kernels without JAX. Each buffer is an allocation of its own, so compute-sanitizer sees every overrun.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <memory>
#include <string>

#include "common/epilogue.cuh"
#include "semi/cuda_kernels.h"

#define MUST(call)                                                               \
  do {                                                                           \
    if (const cudaError_t error = (call)) {                                      \
      std::printf("%s:%d: %s\n", __FILE__, __LINE__, cudaGetErrorString(error)); \
      std::exit(1);                                                              \
    }                                                                            \
  } while (false)

namespace jaxsparse::semi {

DEVICE uint32_t scramble(uint64_t i) {
  i = (i + 1) * 0x9E3779B97F4A7C15;
  i = (i ^ i >> 31) * 0xBF58476D1CE4E5B9;
  return (i ^ i >> 29) * 0x94D049BB133111EB >> 32;
}

DEVICE double read(const void* data, DType dtype, int64_t i) {
  if (dtype == DType::kBF16) return float(static_cast<const bf16*>(data)[i]);
  if (dtype == DType::kF16) return float(static_cast<const f16*>(data)[i]);
  return dtype == DType::kF32 ? static_cast<const float*>(data)[i] : static_cast<const double*>(data)[i];
}

DEVICE void write(void* data, DType dtype, int64_t i, float x) {
  if (dtype == DType::kBF16) static_cast<bf16*>(data)[i] = x;
  if (dtype == DType::kF16) static_cast<f16*>(data)[i] = x;
  if (dtype == DType::kF32) static_cast<float*>(data)[i] = x;
  if (dtype == DType::kF64) static_cast<double*>(data)[i] = x;
}

#define EACH(i, count) \
  for (int64_t i = int64_t{blockIdx.x} * blockDim.x + threadIdx.x; i < (count); i += gridDim.x * blockDim.x)

// Roughly normal numbers; of every `period`, those from `live` on are NaN.
__global__ void fill_numbers(void* data, DType dtype, int64_t count, int64_t live, int64_t period,
                             uint64_t seed) {
  EACH(i, count) {
    const uint32_t r = scramble(i + (seed << 40));
    write(data, dtype, i, i % period < live ? (int(__dp4a(r, 0x01010101u, 0u)) - 510) / 147.8f : NAN);
  }
}

__global__ void fill_codes(uint16_t* meta, int64_t count, bool corrupt, uint64_t seed) {
  EACH(i, count) {
    uint32_t r = scramble(i + (seed << 40)), word = 0;
    for (int group = 0; group < 4; ++group, r /= 6) word |= (0xEDC984 >> r % 6 * 4 & 15) << 4 * group;
    meta[i] = corrupt ? r : word;
  }
}

// Counts the wrong ones among every stride-th result.
__global__ void count_wrong(const Matmul p, int64_t stride, unsigned* wrong) {
  EACH(sample, ceil_div(int64_t{p.matrices} * p.m * p.n, stride)) {
    const int64_t i = sample * stride, row = i / p.n, feature = i % p.n, matrix = row / p.m;
    double sum[] = {p.out.bias ? read(p.out.bias, p.out.bias_dtype, feature) : 0}, size = 1;
    for (int64_t j = 0; j < p.live_rows(); ++j) {
      const int column = j / 2 * 4 + position(p.meta[p.meta_offset(matrix) + j / 8 * p.n + feature], j % 8);
      if (column >= p.k) continue;
      const double term = read(p.x, p.dtype, row * p.k + column) *
                          read(p.values, p.dtype, p.values_offset(matrix) + j * p.n + feature);
      sum[0] += term, size += fabs(term);
    }
    activate(p.out.activation, sum);
    const double rounding = p.out.dtype == DType::kBF16 ? 0x1p-8 : p.out.dtype == DType::kF16 ? 0x1p-11 : 0;
    if (!(fabs(read(p.out.y, p.out.dtype, i) - sum[0]) <= rounding * fabs(sum[0]) + 0x1p-19 * size))
      atomicAdd(wrong, 1);
  }
}

inline std::shared_ptr<void> allocate(int64_t bytes) {
  void* data;
  MUST(cudaMalloc(&data, bytes));
  return {data, cudaFree};
}

inline std::shared_ptr<void> random_numbers(DType dtype, int64_t count, int64_t live = 1,
                                            int64_t period = 1) {
  static uint64_t seed = 0;
  auto data = allocate(count * size_of(dtype));
  fill_numbers<<<256, 256>>>(data.get(), dtype, count, live, period, ++seed);
  return data;
}

struct Weight {
  std::shared_ptr<void> values, meta;

  Weight(const Shape& shape, DType dtype, bool corrupt = false) {
    const int64_t words = shape.meta_offset(shape.matrices);
    values = random_numbers(dtype, shape.values_offset(shape.matrices), int64_t{shape.live_rows()} * shape.n,
                            shape.values_offset(1));
    meta = allocate(2 * words);
    fill_codes<<<256, 256>>>(static_cast<uint16_t*>(meta.get()), words, corrupt,
                             reinterpret_cast<uintptr_t>(meta.get()) >> 20);
  }
};

struct Case {
  Matmul p;
  std::shared_ptr<void> x, y, bias, wrong = allocate(4);

  // `out` gives the dtypes and the activation. Only a product with an activation gets a bias.
  Case(const Shape& shape, int m, DType dtype, Output out) : p{shape, m, dtype} {
    x = random_numbers(dtype, int64_t{p.matrices} * m * p.k);
    if (out.activation != Activation::kNone) bias = random_numbers(out.bias_dtype, p.n);
    y = allocate(results() * size_of(out.dtype));
    p.x = x.get(), p.out = out, p.out.y = y.get(), p.out.bias = bias.get();
  }

  int64_t results() const { return int64_t{p.matrices} * p.m * p.n; }

  const Matmul& with(const Weight& weight) {
    p.values = weight.values.get(), p.meta = static_cast<uint16_t*>(weight.meta.get());
    return p;
  }

  void spoil_results() { MUST(cudaMemset(y.get(), 0xFF, results() * size_of(p.out.dtype))); }

  // Runs the plan on a result full of NaN, and returns how many of every stride-th result are wrong.
  unsigned check(const Plan& plan, const Device& device, int64_t stride = 1) {
    spoil_results();
    MUST(matmul(p, plan, device, nullptr));
    return wrong_results(stride);
  }

  unsigned wrong_results(int64_t stride = 1) {
    MUST(cudaMemset(wrong.get(), 0, 4));
    count_wrong<<<std::min<int64_t>(2048, ceil_div(results() / stride + 1, 64)), 64>>>(
        p, stride, static_cast<unsigned*>(wrong.get()));
    unsigned count;
    MUST(cudaMemcpy(&count, wrong.get(), 4, cudaMemcpyDeviceToHost));
    return count;
  }
};

inline std::vector<Plan> portable_plans(DType dtype) {
  const bool half = size_of(dtype) == 2;
  std::vector<Plan> plans;
  for (const TileShape& tile : half ? stream_tiles() : scalar_tiles()) {
    for (const int warps : {1, 4, 8, 16})
      plans.push_back({half ? Kernel::kStream : Kernel::kScalar, tile, warps});
  }
  if (half) {
    for (const TileShape& tile : tiled_tiles()) plans.push_back({Kernel::kTiled, tile});
  }
  return plans;
}

inline std::string describe(const Plan& plan) {
  constexpr const char* kKernels[] = {"split", "persistent", "stream", "tiled", "scalar"};
  char text[128];
  std::snprintf(text, sizeof text, "%s,%d,%d,%d,%d,%d,%d", kKernels[int(plan.kernel)], plan.tile.features,
                plan.tile.tokens, plan.tile.depth, plan.split, plan.stages, plan.paired);
  return text;
}

}  // namespace jaxsparse::semi
