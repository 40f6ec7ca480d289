// Runs every plan, not only the one that would be chosen, on shapes at the seams, with NaN in all padding.
// `check_plans N` runs every N-th, which suits compute-sanitizer's slow racecheck.
#include "case.cuh"

using namespace jaxsparse;
using namespace jaxsparse::semi;

std::vector<Plan> every_plan(const Matmul& p, const Device& device) {
  std::vector<Plan> plans = portable_plans(p.dtype);
  if (size_of(p.dtype) > 2 || !device.hopper || !rows_aligned(p)) return plans;
  for (const TileShape& tile : split_tiles()) {
    for (const int split : {1, 2, 3, 8}) plans.push_back({Kernel::kSplit, tile, split, 3 + split % 2});
  }
  for (const TileShape& tile : persistent_tiles()) {
    for (const bool paired : {false, true}) plans.push_back({Kernel::kPersistent, tile, 1, 0, paired});
  }
  return plans;
}

// Expands the weight and packs it again, then gathers it at the new pattern. The product must not change.
unsigned check_conversions(Case& test, const Weight& weight, const Device& device) {
  const Matmul& p = test.with(weight);
  Shape unshared = p;
  unshared.sharers = Divisor(1);
  const Weight packed(unshared, p.dtype);
  const auto dense = allocate(p.dense_offset(p.matrices) * size_of(p.dtype));
  const auto run = [&](const Shape& shape, Conversion conversion, const Weight& w) {
    MUST(convert({shape, conversion, size_of(p.dtype), dense.get(), w.values.get(),
                  static_cast<uint16_t*>(w.meta.get())},
                 nullptr));
  };
  Matmul repacked = p;
  repacked.sharers = Divisor(1), repacked.values = packed.values.get(),
  repacked.meta = static_cast<uint16_t*>(packed.meta.get());
  run(p, Conversion::kExpand, weight);
  unsigned wrong = 0;
  for (const Conversion conversion : {Conversion::kPack, Conversion::kGather}) {
    MUST(cudaMemset(packed.values.get(), 0xFF, p.values_offset(p.matrices) * size_of(p.dtype)));
    run(unshared, conversion, packed);
    test.spoil_results();
    MUST(matmul(repacked, choose_plan(repacked, device, false), device, nullptr));
    wrong += test.wrong_results();
  }
  return wrong;
}

int main(int argc, char** argv) {
  const int every = argc > 1 ? std::atoi(argv[1]) : 1;
  Device device;
  MUST(current_device(&device));
  device.clusters[1] = 3, device.clusters[2] = 2;  // so that a persistent block gets several tiles
  const struct {
    Shape shape;
    int m;
  } problems[] = {
      {{1, Divisor(1), 8, 8}, 1},      {{1, Divisor(1), 1032, 72}, 7},   {{1, Divisor(1), 2120, 264}, 17},
      {{4, Divisor(2), 200, 136}, 33}, {{1, Divisor(1), 776, 520}, 130}, {{2, Divisor(1), 648, 312}, 391},
      {{1, Divisor(1), 1, 1}, 1},      {{3, Divisor(3), 1027, 67}, 5},   {{2, Divisor(1), 333, 131}, 140},
      {{1, Divisor(1), 130, 64}, 20},
  };
  int runs = 0, passed = 0, failed = 0;
  for (const auto& [shape, m] : problems) {
    for (const DType dtype : {DType::kBF16, DType::kF16, DType::kF32, DType::kF64}) {
      const Weight weight(shape, dtype), corrupt(shape, dtype, /*corrupt=*/true);
      const DType wide = size_of(dtype) == 2 ? DType::kF32 : dtype;
      const Output outputs[] = {{nullptr, nullptr, dtype, dtype, Activation::kNone},
                                {nullptr, nullptr, dtype, wide, Activation(1 + m % 4)},
                                {nullptr, nullptr, wide, dtype, Activation(1 + (m + 2) % 4)}};
      for (const Output& out : outputs) {
        Case test(shape, m, dtype, out);
        const auto tally = [&](const std::string& what, unsigned wrong) {
          ++(wrong ? failed : passed);
          if (!wrong) return;
          std::printf("%u wrong: %s on %d x [%d, %d] @ [%d, %d], dtypes %d -> %d, activation %d\n", wrong,
                      what.c_str(), test.p.matrices, test.p.m, test.p.k, test.p.k, test.p.n, int(dtype),
                      int(out.dtype), int(out.activation));
        };
        if (&out == outputs) tally("conversions", check_conversions(test, weight, device));
        for (const Plan& plan : every_plan(test.with(weight), device)) {
          if (runs++ % every) continue;
          MUST(matmul(test.with(corrupt), plan, device, nullptr));  // may give anything, inside its buffers
          test.with(weight);
          tally(describe(plan), test.check(plan, device));
        }
      }
    }
    std::printf("%d x [%d, %d] @ [%d, %d]: %d passed and %d failed so far\n", shape.matrices, m, shape.k,
                shape.k, shape.n, passed, failed);
    std::fflush(stdout);
  }
  return failed > 0;
}
