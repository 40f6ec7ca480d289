// Random bitmap weights, and the answer to a product with one.
#pragma once

#include "bitmap/cuda_kernels.h"
#include "support.cuh"

namespace jaxsparse::bitmap {

// The share of zeros in a weight. Where it is uneven, each tile is full, empty, or drawn at that share.
struct Zeros {
  double share;
  bool uneven = false;
};

// A stack of weights, beside the same as dense matrices.
struct Weight {
  Shape shape;
  DType dtype;
  Buffer values, bits, offsets, dense;

  const Matmul& in(Matmul& p) const {
    p.values = values.get(), p.nse = shape.nse, p.bits = shape.bits, p.offsets = shape.offsets;
    return p;
  }

  // Returns the same weight with leaves of its own.
  Weight copy() const {
    const auto again = [](const Buffer& from, int64_t bytes) {
      const Buffer to = allocate(bytes);
      MUST(cudaMemcpy(to.get(), from.get(), bytes, cudaMemcpyDeviceToDevice));
      return to;
    };
    const int64_t patterns = shape.matrices / shape.sharers;
    Weight w = {shape,
                dtype,
                again(values, shape.values_offset(shape.matrices) * size_of(dtype)),
                again(bits, 2 * patterns * shape.words() * shape.n),
                again(offsets, 4 * patterns * (shape.tiles() + 1)),
                dense};
    w.shape.bits = static_cast<uint16_t*>(w.bits.get()),
    w.shape.offsets = static_cast<int32_t*>(w.offsets.get());
    return w;
  }

  Convert conversion(bool expands, void* dense, void* values) const {
    return {shape, expands, size_of(dtype), dense, values};
  }
};

// Calls fn(word row, column, word) on a tile's words, in the order of their values.
template <typename Fn>
DEVICE void for_each_word(const Shape& p, int matrix, int tile, Fn fn) {
  const int top = tile % p.strip_tiles() * 2, left = tile / p.strip_tiles() * kStrip;
  for (int row = top; row < min(top + 2, p.words()); ++row) {
    for (int column = left; column < min(left + kStrip, p.n); ++column)
      fn(row, column, p.bits_of(matrix)[int64_t{row} * p.n + column]);
  }
}

inline Buffer random_bits(const Shape& p, Zeros zeros) {
  const int64_t count = int64_t{p.matrices / p.sharers} * p.words() * p.n;
  const Buffer bits = allocate(2 * count);
  for_each(count, [=, words = static_cast<uint16_t*>(bits.get()), seed = new_seed()] __device__(int64_t i) {
    const int row = i / p.n % p.words(), column = i % p.n;
    const int kind = zeros.uneven ? scramble(~seed + row / 2 * p.strips() + column / kStrip) % 3 : 2;
    const double share = kind < 2 ? kind : zeros.share;
    uint16_t word = 0;
    for (int b = 0; b < min(kWordRows, p.k - kWordRows * row); ++b)
      word |= (scramble(seed + 16 * i + b) >= share * 0x1p32) << b;
    words[i] = word;
  });
  return bits;
}

// The fullest matrix gets `spare` places of padding, and all padding holds junk.
inline Weight random_weight(Shape p, DType dtype, Zeros zeros, int spare = 0) {
  Weight w = {p, dtype};
  p.bits = static_cast<uint16_t*>((w.bits = random_bits(p, zeros)).get());
  const int tiles = p.tiles(), patterns = p.matrices / p.sharers, size = size_of(dtype);
  std::vector<int32_t> offsets(patterns * (tiles + 1));
  const Buffer counts = upload(offsets);
  for_each(patterns * tiles, [=, to = static_cast<int*>(counts.get())] __device__(int64_t i) {
    for_each_word(p, i / tiles * p.sharers.value, i % tiles,
                  [&](int, int, uint16_t word) { to[i + i / tiles + 1] += __popc(word); });
  });
  MUST(cudaMemcpy(offsets.data(), counts.get(), 4 * offsets.size(), cudaMemcpyDeviceToHost));
  for (size_t i = 0; i < offsets.size(); ++i) offsets[i] += i % (tiles + 1) ? offsets[i - 1] : 0;
  p.nse = std::max(1, *std::max_element(offsets.begin(), offsets.end()) + spare);
  p.offsets = static_cast<int32_t*>((w.offsets = upload(offsets)).get());
  w.shape = p, w.values = random_numbers(dtype, p.values_offset(p.matrices), 0);
  w.dense = allocate(p.dense_offset(p.matrices) * size);
  MUST(cudaMemset(w.dense.get(), 0, p.dense_offset(p.matrices) * size));
  for_each(p.matrices * tiles,
           [=, values = w.values.get(), dense = w.dense.get(), seed = new_seed()] __device__(int64_t i) {
             const int matrix = i / tiles;
             int64_t at = p.values_offset(matrix) + p.offsets_of(matrix)[i % tiles];
             for_each_word(p, matrix, i % tiles, [&](int row, int column, uint16_t word) {
               for (; word; word &= word - 1, ++at) {
                 const int64_t entry = p.dense_offset(matrix) + (row * 16ll + __ffs(word) - 1) * p.n + column;
                 write_random(values, dtype, at, seed), write_random(dense, dtype, entry, seed + at - entry);
               }
             });
           });
  return w;
}

// Among every stride-th result. If `broken` is not -1, that output must be NaN, and any other may be.
inline unsigned wrong_results(const Matmul& p, const Weight& w, int64_t stride = 1, int broken = -1) {
  const int outputs = p.outputs(), inputs = p.inputs();
  return count_wrong(
      int64_t{p.matrices} * p.m * outputs, stride, [=, dense = w.dense.get()] __device__(int64_t i) -> bool {
        const TileCoord at = {int(i / outputs / p.m), int(i / outputs % p.m), int(i % outputs)};
        const double result = read(p.out.y, p.out.dtype, i);
        if (broken >= 0 && (at.feature == broken || result != result)) return result == result;
        Exact exact;
        for (int64_t j = 0; j < inputs; ++j) {
          const int64_t entry = p.transposed ? int64_t{at.feature} * p.n + j : j * p.n + at.feature;
          exact.add(read(p.x, p.dtype, at.row(p) * inputs + j) *
                    read(dense, p.values_dtype, p.dense_offset(p.stored(at.matrix)) + entry));
        }
        return exact.differs(p.out, {p.m, outputs}, at);
      });
}

// A product with the weight that it reads, as benchmarks/time_plans.cu checks it.
struct Job : Matmul {
  Weight weight;
};

inline unsigned wrong_results(const Job& job, int64_t stride) {
  return wrong_results(job, job.weight, stride);
}

// The dense side of a product, which may be transposed.
inline Operands dense_side(Matmul& p, const Kind& kind) {
  if (p.transposed) std::swap(p.k, p.n);
  const Operands operands(p, kind);
  if (p.transposed) std::swap(p.k, p.n);
  return operands;
}

inline std::vector<Plan> every_plan(const Matmul& p, const Device& device) {
  std::vector<Plan> plans;
  for (const TileShape& tile : portable_tiles(p)) plans.push_back({Kernel::kPortable, tile});
  if (!device.hopper || p.transposed) return plans;
  for (const int split_k : {1, 2, 5, 8}) {
    for (const TileShape& tile : stream_tiles(p))
      plans.push_back({Kernel::kStream, tile, split_k, 0, split_k % 2 == 1});
    for (const TileShape& tile : tiled_tiles()) {
      if (size_of(p.dtype) == 2 && rows_aligned(p))
        plans.push_back({Kernel::kTiled, tile, split_k, 2 + split_k % 3});
    }
  }
  return plans;
}

inline std::string describe(const Plan& plan) {
  constexpr const char* kKernels[] = {"portable", "stream", "tiled"};
  return format("%s,%d,%d,%d,%d,%d,%d", kKernels[int(plan.kernel)], plan.tile.features, plan.tile.tokens,
                plan.tile.block_k, plan.split_k, plan.stages, plan.prefetches);
}

}  // namespace jaxsparse::bitmap
