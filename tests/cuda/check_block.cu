// Runs every block plan, not only the one that would be chosen, on shapes at the seams, in every orientation,
// with junk in all padding. Each runs on a corrupt pattern first, which may give anything inside its buffers,
// but must give NaN if the ends of its indptr show the fault.
#include "block_case.cuh"

using namespace jaxsparse;
using namespace jaxsparse::block;

struct Problem {
  int matrices, sharers, m, k, n, block_k, width;
  double density = 0.4;
};

// Counts the NaNs that a result lacks. It has `count` elements for each matrix.
unsigned missing_nans(const Walk& walk, int matrices, const void* result, DType dtype, int64_t count) {
  return count_misplaced_nans(result, dtype, matrices * count, [=] __device__(int64_t i) -> bool {
    return walk.broken(i / count) || read(result, dtype, i) != read(result, dtype, i);
  });
}

// The bits of `flags` choose the orientations.
void check_matmul(const Problem& s, const Kind& kind, int flags, const Device& device, Tally& tally) {
  Matmul p = {s.matrices,     s.m, s.k, s.n, s.block_k, s.width, bool(flags & 1), bool(flags & 2),
              bool(flags & 4)};
  const Pattern pattern = random_pattern(s.matrices / s.sharers, s.sharers, ceil_div(s.n, s.width),
                                         ceil_div(s.k, s.block_k), s.density, /*ordered=*/flags != 1);
  const Operands operands(p, kind);
  p.walk = pattern.walk;
  const Buffer values = random_values(p), scratch = allocate(cuda_scratch_bytes(p));
  p.values = values.get();
  for (const Plan& plan : every_plan(p, device)) {
    if (!tally.wants_next()) continue;
    const Pattern corrupt = corrupted(p.walk, s.matrices / s.sharers);
    Matmul spoiled = p;
    spoiled.walk = corrupt.walk;
    operands.clear_results();
    MUST(matmul(spoiled, plan, device, scratch.get(), nullptr));
    const unsigned missing = missing_nans(spoiled.walk, p.matrices, p.out.y, p.out.dtype, int64_t{p.m} * p.n);
    operands.spoil_results();
    MUST(matmul(p, plan, device, scratch.get(), nullptr));
    tally.record(missing + wrong_results(p),
                 describe(plan) + " on " + kind.describe() + format(", flags %d", flags));
  }
}

void check_sampled(const Problem& s, DType dtype, int flags, const Device& device, Tally& tally) {
  const bool by_column = flags % 3 == 0, wide = flags % 2 || dtype == DType::kI8;
  const int rows = ceil_div(s.k, s.block_k), columns = ceil_div(s.n, s.width);
  const Pattern pattern = random_pattern(s.matrices / s.sharers, s.sharers, by_column ? columns : rows,
                                         by_column ? rows : columns, 0.3, by_column);
  const DType result = wide ? acc_dtype(dtype) : dtype;
  const int64_t tokens = int64_t{s.matrices} * s.m,
                bytes = int64_t{s.matrices} * pattern.walk.blocks * s.block_k * s.width * size_of(result);
  const Buffer a = random_numbers(dtype, tokens * s.k), b = random_numbers(dtype, tokens * s.n),
               values = allocate(bytes);
  const Sampled p = {
      s.matrices,      s.m,   s.k,    s.n,     s.block_k, s.width,      by_column,   bool(flags & 1),
      bool(flags & 2), dtype, result, a.get(), b.get(),   values.get(), pattern.walk};
  for (const Plan& plan : every_plan(p, device)) {
    if (!tally.wants_next()) continue;
    const Pattern corrupt = corrupted(p.walk, s.matrices / s.sharers);
    Sampled spoiled = p;
    spoiled.walk = corrupt.walk;
    MUST(cudaMemset(values.get(), 0, bytes));
    MUST(sampled(spoiled, plan, nullptr));
    const unsigned missing =
        missing_nans(spoiled.walk, p.matrices, p.values, result, bytes / size_of(result) / p.matrices);
    MUST(cudaMemset(values.get(), 0xFF, bytes));
    MUST(sampled(p, plan, nullptr));
    tally.record(missing + wrong_results(p),
                 "sampled " + describe(plan) + format(" on dtype %d, flags %d", int(dtype), flags));
  }
}

int main(int argc, char** argv) {
  Tally tally(argc, argv);
  const Device device = crowded_device();
  const Problem problems[] = {
      {1, 1, 1, 1, 1, 1, 1},
      {2, 1, 5, 37, 21, 2, 3},
      {1, 1, 150, 70, 150, 5, 70},
      {1, 1, 3, 700, 9, 300, 4},
      {1, 1, 1, 16, 16, 16, 16},
      {4, 2, 19, 147, 101, 48, 16},
      {1, 1, 9, 4400, 48, 32, 16},
      {2, 2, 40, 176, 208, 32, 32},
      {1, 1, 264, 208, 328, 64, 64},
      {1, 1, 131, 272, 395, 128, 128},
      {2, 1, 72, 80, 400, 64, 192},
      {2, 1, 1096, 1104, 904, 64, 128},
      {1, 1, 2320, 592, 1000, 32, 96},
      {1, 1, 24, 2320, 136, 32, 32},
      {1, 1, 8, 4400, 200, 64, 64},
      {1, 1, 136, 128, 1024, 32, 32, 0.01},
      {2, 1, 1296, 1040, 1496, 64, 64, 0.03},
  };
  using D = DType;
  const std::pair<D, D> dtypes[] = {{D::kBF16, D::kBF16}, {D::kF16, D::kF16}, {D::kF32, D::kF32},
                                    {D::kF64, D::kF64},   {D::kBF16, D::kI8}, {D::kF16, D::kI8},
                                    {D::kBF16, D::kF8},   {D::kF16, D::kF8},  {D::kF32, D::kI8},
                                    {D::kI8, D::kI8},     {D::kF8, D::kF8}};
  for (const Problem& s : problems) {
    if (kEmulated && 1.0 * s.matrices * s.m * s.k * s.n > 2e7) continue;
    for (const auto& [dtype, values_dtype] : dtypes) {
      const std::vector<Kind> kinds = kinds_of(dtype, values_dtype, s.m);
      for (int i = 0; i < 12; ++i) check_matmul(s, kinds[i % 3], i < 6 ? i % 2 : i - 4, device, tally);
      for (int flags = 0; flags < 4 && dtype == values_dtype && dtype != D::kF8; ++flags)
        check_sampled(s, dtype, flags, device, tally);
    }
    tally.report(format("%d x [%d, %d] @ [%d, %d] in blocks of %d x %d", s.matrices, s.m, s.k, s.k, s.n,
                        s.block_k, s.width));
  }
  return tally.status();
}
