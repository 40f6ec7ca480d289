// Random operands in device memory and a plain check of results, for programs that run the kernels without
// JAX. Each buffer is an allocation of its own, so a sanitizer sees every overrun.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <memory>
#include <string>
#include <vector>

#include "common/device.h"
#include "gemm/epilogue.cuh"

#define MUST(call)                                                               \
  do {                                                                           \
    if (const cudaError_t error = (call)) {                                      \
      std::printf("%s:%d: %s\n", __FILE__, __LINE__, cudaGetErrorString(error)); \
      std::exit(1);                                                              \
    }                                                                            \
  } while (false)

namespace jaxsparse {

#ifdef JAXSPARSE_EMULATED
using emulator::kLaunchesOnly;
inline const bool kEmulated = !kLaunchesOnly;  // kernels run on the CPU, so only small problems will do

template <typename Fn>
void for_each(int64_t count, Fn fn) {
  for (int64_t i = 0; i < count && !kLaunchesOnly; ++i) fn(i);
}
#else
constexpr bool kEmulated = false, kLaunchesOnly = false;

template <typename Fn>
__global__ void for_each_kernel(int64_t count, Fn fn) {
  for (int64_t i = blockIdx.x * 64 + threadIdx.x; i < count; i += gridDim.x * 64) fn(i);
}

template <typename Fn>
void for_each(int64_t count, Fn fn) {
  const int blocks = std::min<int64_t>(2048, count / 64 + 1);
  for_each_kernel<<<blocks, 64>>>(count, fn);
}
#endif

HOST_DEVICE uint32_t scramble(uint64_t i) {
  i = (i + 1) * 0x9E3779B97F4A7C15;
  i = (i ^ i >> 31) * 0xBF58476D1CE4E5B9;
  return (i ^ i >> 29) * 0x94D049BB133111EB >> 32;
}

inline uint64_t new_seed() {
  static uint64_t count = 0;
  return ++count << 40;
}

DEVICE double read(const void* data, DType dtype, int64_t i) {
  if (dtype == DType::kI32) return load_as<int32_t>(data, dtype, i);
  return dtype == DType::kF64 ? load_as<double>(data, dtype, i) : load_as<float>(data, dtype, i);
}

// Writes one float of 16 bits or more.
DEVICE void write(void* data, DType dtype, int64_t i, float x) {
  if (dtype == DType::kBF16) static_cast<bf16*>(data)[i] = x;
  if (dtype == DType::kF16) static_cast<f16*>(data)[i] = x;
  if (dtype == DType::kF32) static_cast<float*>(data)[i] = x;
  if (dtype == DType::kF64) static_cast<double*>(data)[i] = x;
}

// Writes a roughly normal number, or junk that would spoil any result. Integers cover all of int8.
DEVICE void write_random(void* data, DType dtype, int64_t i, uint64_t seed, bool junk = false) {
  const uint32_t r = scramble(seed + i);
  const float x = junk ? NAN : (int(r % 256 + r / 256 % 256 + r / 65536 % 256 + (r >> 24)) - 510) / 147.8f;
  write(data, dtype, i, x);
  if (dtype == DType::kF8)
    static_cast<f8*>(data)[i] = f8(roundf(2 * x) / 2);  // whose sums are exact on tensor cores
  if (dtype == DType::kI8 || dtype == DType::kI4) static_cast<int8_t*>(data)[i] = r;
  if (dtype == DType::kI32) static_cast<int32_t*>(data)[i] = int8_t(r);
}

using Buffer = std::shared_ptr<void>;

inline Buffer allocate(int64_t bytes) {
  void* data;
  MUST(cudaMalloc(&data, bytes));
  return {data, cudaFree};
}

inline Buffer upload(const std::vector<int32_t>& numbers) {
  Buffer buffer = allocate(4 * numbers.size());
  MUST(cudaMemcpy(buffer.get(), numbers.data(), 4 * numbers.size(), cudaMemcpyHostToDevice));
  return buffer;
}

// Of every `period` numbers, those from `live` on are junk.
inline Buffer random_numbers(DType dtype, int64_t count, int64_t live = 1, int64_t period = 1) {
  Buffer buffer = allocate(count * size_of(dtype));
  for_each(count, [=, data = buffer.get(), seed = new_seed()] __device__(int64_t i) {
    write_random(data, dtype, i, seed, i % period >= live);
  });
  return buffer;
}

inline Buffer random_scales(int64_t count) {
  Buffer buffer = allocate(4 * count);
  for_each(count, [data = static_cast<float*>(buffer.get()), seed = new_seed()] __device__(int64_t i) {
    data[i] = (1 + scramble(seed + i) % 64) / 2048.0f;
  });
  return buffer;
}

// How many of every stride-th index below `count` are wrong.
template <typename IsWrong>
unsigned count_wrong(int64_t count, int64_t stride, IsWrong is_wrong) {
  const Buffer buffer = upload({0});
  for_each(ceil_div(count, stride), [=, total = static_cast<int*>(buffer.get())] __device__(int64_t i) {
    if (is_wrong(i * stride)) atomicAdd(total, 1);
  });
  unsigned wrong;
  MUST(cudaMemcpy(&wrong, buffer.get(), 4, cudaMemcpyDeviceToHost));
  return wrong;
}

// How many of `count` results are NaN where is_broken(i) is false, or are not where it is true. Integers have
// no NaN, and so always pass.
template <typename IsBroken>
unsigned count_misplaced_nans(const void* data, DType dtype, int64_t count, IsBroken is_broken) {
  if (dtype == DType::kI32) return 0;
  return count_wrong(count, 1, [=] __device__(int64_t i) -> bool {
    const double result = read(data, dtype, i);
    return (result != result) != is_broken(i);
  });
}

// A sum in float64, to which a result is compared.
struct Exact {
  double sum = 0, size = 1;

  DEVICE void add(double term) { sum += term, size += fabs(term); }

  // Allows one rounding to the result's dtype, and the error of a sum in float32.
  DEVICE bool differs(const Output& out, const Extent& y, TileCoord at) const {
    const int64_t matrix = at.matrix;
    const double scale = (out.scale ? out.scale[matrix * y.features + at.feature] : 1.0) *
                         (out.x_scale ? out.x_scale[matrix * y.tokens + at.token] : 1.0);
    double expected[] = {sum * scale + (out.bias ? read(out.bias, out.bias_dtype, at.feature) : 0)};
    activate(out.activation, expected);
    const double rounding = out.dtype == DType::kBF16 ? 0x1p-8 : out.dtype == DType::kF16 ? 0x1p-11 : 0;
    const double summing = out.dtype == DType::kI32 ? 0 : 0x1p-19 * (1 + size * scale);
    return !(fabs(read(out.y, out.dtype, y.offset(at)) - expected[0]) <=
             rounding * fabs(expected[0]) + summing);
  }
};

// The dtypes of a product and what its epilogue does.
struct Kind {
  DType dtype, values_dtype, y_dtype, bias_dtype;
  bool bias;
  Activation activation;
  int scales;

  std::string describe() const {
    constexpr const char* kNames[] = {"bf16", "f16", "f32", "f64", "i8", "f8", "i32", "i4"};
    return std::string(kNames[int(dtype)]) + " @ " + kNames[int(values_dtype)] + " -> " +
           kNames[int(y_dtype)] + ", activation " + std::to_string(int(activation)) + ", scales " +
           std::to_string(scales);
  }
};

// A plain product and two with an epilogue. `variety` picks the activations.
inline std::vector<Kind> kinds_of(DType dtype, DType values_dtype, int variety) {
  const DType wide = acc_dtype(dtype);
  const Activation first = Activation(1 + variety % 4), second = Activation(1 + (variety + 2) % 4),
                   none = Activation::kNone;
  const int scales = size_of(values_dtype) == 1;
  if (size_of(dtype) == 1) {
    return {{dtype, dtype, wide, wide, true, none, 0},
            {dtype, dtype, variety % 2 ? DType::kBF16 : DType::kF16, DType::kF32, true, first, 2},
            {dtype, dtype, DType::kF32, DType::kBF16, true, second, 1}};
  }
  return {{dtype, values_dtype, dtype, dtype, false, none, 0},
          {dtype, values_dtype, dtype, wide, true, first, scales},
          {dtype, values_dtype, wide, dtype, true, second, 2 * scales}};
}

// The dense side of a product.
struct Operands {
  Buffer x, y, bias, scale, x_scale;
  int64_t y_bytes;

  template <typename Product>
  Operands(Product& p, const Kind& kind) : Operands(p, kind, p.matrices) {}

  template <typename Product>
  Operands(Product& p, const Kind& kind, int planes) {
    const int64_t rows = int64_t{planes} * p.m;
    x = random_numbers(kind.dtype, rows * p.k);
    y = allocate(y_bytes = rows * p.n * size_of(kind.y_dtype));
    if (kind.bias) bias = random_numbers(kind.bias_dtype, p.n);
    if (kind.scales > 0) scale = random_scales(int64_t{p.matrices} * p.n);
    if (kind.scales > 1) x_scale = random_scales(rows);
    p.dtype = kind.dtype, p.values_dtype = kind.values_dtype, p.x = x.get();
    p.out = {y.get(),
             bias.get(),
             kind.y_dtype,
             kind.bias_dtype,
             kind.activation,
             static_cast<float*>(scale.get()),
             static_cast<float*>(x_scale.get())};
  }

  void spoil_results() const { MUST(cudaMemset(y.get(), 0xFF, y_bytes)); }
  void clear_results() const { MUST(cudaMemset(y.get(), 0, y_bytes)); }
};

// Counts checks. A program's argument N makes it run every N-th, which suits the slower tools.
class Tally {
 public:
  Tally(int argc, char** argv) : every_(argc > 1 ? std::atoi(argv[1]) : 1) {}

  bool wants_next() { return scramble(seen_++) % every_ == 0; }

  void record(unsigned wrong, const std::string& what) {
    if (kLaunchesOnly) wrong = 0;  // there is no result, and a launch that is refused ends the program
    ++(wrong ? failed_ : passed_);
    if (wrong) std::printf("%u wrong: %s\n", wrong, what.c_str());
  }

  void report(const std::string& problem) const {
    std::printf("%s: %d passed and %d failed so far\n", problem.c_str(), passed_, failed_);
    std::fflush(stdout);
  }

  int status() const { return failed_ > 0 || passed_ == 0; }

 private:
  int every_, seen_ = 0, passed_ = 0, failed_ = 0;
};

template <typename... Arguments>
std::string format(const char* pattern, Arguments... arguments) {
  char text[256];
  std::snprintf(text, sizeof text, pattern, arguments...);
  return text;
}

// The device, with so few multiprocessors that a persistent block gets several tiles.
inline Device crowded_device() {
  Device device;
  MUST(current_device(&device));
  device.clusters[1] = 3, device.clusters[2] = 2;
  return device;
}

}  // namespace jaxsparse
