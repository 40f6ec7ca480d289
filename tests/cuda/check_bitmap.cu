// Runs every bitmap plan, not only the one that would be chosen, on shapes at the seams, with junk in all
// padding, and with offsets that are corrupt.
#include "bitmap_case.cuh"

using namespace jaxsparse;
using namespace jaxsparse::bitmap;

enum class Fault { kWild, kOffByOne, kMarked };

// Returns the weight with other offsets, which at least spoil the last tile of each matrix.
Weight corrupted(Weight w, Fault fault) {
  const int length = w.shape.tiles() + 1;
  std::vector<int32_t> offsets(w.shape.matrices / w.shape.sharers * length);
  MUST(cudaMemcpy(offsets.data(), w.offsets.get(), 4 * offsets.size(), cudaMemcpyDeviceToHost));
  const uint64_t seed = new_seed();
  for (size_t i = 0; i < offsets.size(); ++i) {
    const int32_t noise = scramble(seed + i);
    if (fault == Fault::kMarked) offsets[i] = -1;
    if (fault == Fault::kWild && i % length && noise % 3 == 0) offsets[i] = noise % 2 ? noise : noise >> 18;
    if (fault != Fault::kMarked && i % length == length - 1) offsets[i] += offsets[i] > 0 ? -1 : 1;
  }
  w.shape.offsets = static_cast<int32_t*>((w.offsets = upload(offsets)).get());
  return w;
}

unsigned count_unequal(const void* a, const void* b, int64_t bytes) {
  return count_wrong(bytes, 1, [=] __device__(int64_t i) -> bool {
    return static_cast<const char*>(a)[i] != static_cast<const char*>(b)[i];
  });
}

// Expanding must give the dense matrix, and gathering from that the values, with zeros as padding.
unsigned check_conversions(const Weight& w) {
  const Shape p = w.shape;
  const int size = size_of(w.dtype);
  const int64_t dense_bytes = p.dense_offset(p.matrices) * size, bytes = p.values_offset(p.matrices) * size;
  const Buffer dense = allocate(dense_bytes), values = allocate(bytes);
  const auto run = [&](const Weight& weight) {
    MUST(cudaMemset(dense.get(), 0x55, dense_bytes));
    MUST(cudaMemset(values.get(), 0x55, bytes));
    MUST(convert(weight.conversion(true, dense.get(), w.values.get()), nullptr));
    MUST(convert(weight.conversion(false, w.dense.get(), values.get()), nullptr));
  };
  const uint8_t *expanded = static_cast<uint8_t*>(dense.get()),
                *gathered = static_cast<uint8_t*>(values.get()),
                *stored = static_cast<uint8_t*>(w.values.get());
  run(corrupted(w, Fault::kWild));
  run(corrupted(w, Fault::kMarked));
  unsigned wrong =
      count_wrong(dense_bytes, 1, [=] __device__(int64_t i) -> bool { return expanded[i] != 0xFF; });
  wrong += count_wrong(bytes, 1, [=] __device__(int64_t i) -> bool { return gathered[i] != 0xFF; });
  run(w);
  return wrong + count_unequal(expanded, w.dense.get(), dense_bytes) +
         count_wrong(bytes, 1, [=] __device__(int64_t i) -> bool {
           return gathered[i] !=
                  (i / size % p.nse < p.offsets_of(i / size / p.nse)[p.tiles()] ? stored[i] : 0);
         });
}

unsigned check_plan(Matmul p, const Plan& plan, const Operands& operands, const Weight& w, Fault fault) {
  const Weight corrupt = corrupted(w, fault);
  operands.clear_results();
  MUST(matmul(corrupt.in(p), plan, nullptr));
  const unsigned unmarked = wrong_results(p, w, 1, p.outputs() - 1);
  operands.spoil_results();
  MUST(matmul(w.in(p), plan, nullptr));
  return unmarked + wrong_results(p, w);
}

int main(int argc, char** argv) {
  Tally tally(argc, argv);
  Device device;
  MUST(current_device(&device));
  const struct {
    int matrices, sharers, m, k, n;
    Zeros zeros;
    int spare = 0, layers = 0, layer = 0;  // the last two, of a stack from which the one matrix is read
  } problems[] = {
      {1, 1, 1, 8, 8, {0.5}},
      {1, 1, 3, 64, 64, {0}},
      {1, 1, 2, 96, 72, {1}},
      {1, 1, 7, 1032, 72, {0.5, true}, 5},
      {1, 1, 17, 4432, 136, {0.3}},
      {4, 2, 33, 208, 144, {0.8}, 3},
      {1, 1, 200, 144, 528, {0.5, true}},
      {2, 1, 391, 1680, 304, {0.5}, 100},
      {1, 1, 1, 1, 1, {0}},
      {3, 3, 5, 1027, 67, {0.6, true}},
      {2, 1, 70, 333, 131, {0.95}, 1},
      {1, 1, 35, 272, 144, {0.5}, 0, 3, 2},
      {1, 1, 3, 50, 21, {0.5}, 0, 2, 7},
  };
  using D = DType;
  const std::pair<D, D> dtypes[] = {{D::kBF16, D::kBF16}, {D::kF16, D::kF16}, {D::kF32, D::kF32},
                                    {D::kBF16, D::kI8},   {D::kF16, D::kI8},  {D::kBF16, D::kF8},
                                    {D::kF16, D::kF8}};
  int faults = 0;
  for (const auto& [matrices, sharers, m, k, n, zeros, spare, layers, layer] : problems) {
    if (kEmulated && 1.0 * matrices * m * k * n > 2e7) continue;
    const Shape stack = {layers ? layers : matrices, Divisor(sharers), k, n};
    for (const DType dtype : {D::kI8, D::kBF16, D::kF32, D::kF64})
      tally.record(check_conversions(random_weight(stack, dtype, zeros, spare)),
                   format("%d bytes", size_of(dtype)));
    for (const auto& [dtype, values_dtype] : dtypes) {
      const Weight weight = random_weight(stack, values_dtype, zeros, spare);
      const Buffer index = upload({layer});
      for (const bool transposed : {false, true}) {
        if (transposed && dtype == D::kF32) continue;
        Matmul p = {{matrices, Divisor(sharers), k, n}, {}, m, transposed};
        if (layers) p.layer = static_cast<int32_t*>(index.get()), p.layers = layers;
        for (const Kind& kind : kinds_of(dtype, values_dtype, m)) {
          const Operands operands = dense_side(p, kind);
          for (const Plan& plan : every_plan(weight.in(p), device)) {
            if (!tally.wants_next()) continue;
            tally.record(check_plan(p, plan, operands, weight, Fault(faults++ % 3)),
                         describe(plan) + (transposed ? " transposed on " : " on ") + kind.describe());
          }
        }
      }
    }
    tally.report(format("%d x %d tokens on [%d, %d], of %d layers", matrices, m, k, n, layers));
  }
  return tally.status();
}
