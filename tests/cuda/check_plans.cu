// Runs every plan, not only the one that would be chosen, on shapes at the seams, with NaN in all padding.
// `check_plans N` runs every N-th, which suits compute-sanitizer.
#include "case.cuh"

using namespace jaxsparse;
using namespace jaxsparse::semi;

int main(int argc, char** argv) {
  const int every = argc > 1 ? std::atoi(argv[1]) : 1;
  Device device;
  MUST(current_device(&device));
  const struct {
    Shape shape;
    int m;
  } problems[] = {
      {{1, 1, 8, 8}, 1},       {{1, 1, 1032, 72}, 7},  {{1, 1, 2120, 264}, 17}, {{4, 2, 200, 136}, 33},
      {{1, 1, 776, 520}, 130}, {{2, 1, 648, 312}, 391}, {{1, 1, 136, 9000}, 1100}, {{1, 1, 1, 1}, 1},
      {{3, 3, 1027, 67}, 5},   {{2, 1, 333, 131}, 140}, {{1, 1, 130, 64}, 20},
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
        for (const bool portable : {false, true}) {
          for (const Plan& plan : candidate_plans(test.with(weight), device, portable)) {
            if (size_of(dtype) == 2 && runs++ % every) continue;
            MUST(matmul(test.with(corrupt), plan, device, nullptr));  // may give anything, inside its buffers
            test.with(weight);
            const unsigned wrong = test.check(plan, device);
            ++(wrong ? failed : passed);
            if (wrong && failed <= 30) {
              std::printf("%u wrong: %s on %d x [%d, %d] @ [%d, %d], dtypes %d -> %d, activation %d\n", wrong,
                          describe(plan).c_str(), shape.matrices, m, shape.k, shape.k, shape.n, int(dtype), int(out.dtype),
                          int(out.activation));
            }
          }
        }
      }
    }
  }
  std::printf("%d passed, %d failed\n", passed, failed);
  return failed > 0;
}
