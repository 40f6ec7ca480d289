// Runs the CSR kernels under many plans, on even and very uneven rows, with junk in the padding.
// Each runs on a corrupt pattern first, which may give anything inside its buffers, but must give NaN if the
// ends of its indptr show the fault. A second argument leaves those out, for racecheck: where indices are out
// of order, threads may write the same place.
#include "csr_case.cuh"

using namespace jaxsparse;
using namespace jaxsparse::csr;

namespace {

// Counts the NaNs that a result lacks. It has `count` elements for each matrix.
unsigned missing_nans(const Job& p, int64_t count) {
  return count_misplaced_nans(p.result, p.result_dtype, p.matrices * count,
                              [=] __device__(int64_t i) -> bool {
                                const double result = read(p.result, p.result_dtype, i);
                                return p.pattern(i / count).broken() || result != result;
                              });
}

struct Checker {
  const Shape& s;
  DType dtype;
  const Device& device;
  Tally& tally;
  const Pattern& pattern;
  const Pattern* corrupt;

  // run(job) and count(job) of a job whose result has this many elements.
  template <typename Work, typename Run, typename Count>
  void check(Work p, int64_t elements, const std::string& what, Run run, Count count) const {
    const int64_t bytes = elements * s.matrices * size_of(p.result_dtype);
    const Buffer result = allocate(bytes);
    p.result = result.get();
    Work spoiled = p;
    unsigned missing = 0;
    if (corrupt) {
      spoiled.first = corrupt->job.first;
      MUST(cudaMemset(result.get(), 0, bytes));
      MUST(run(spoiled));
      missing = missing_nans(spoiled, elements);
    }
    MUST(cudaMemset(result.get(), 0xFF, bytes));
    MUST(run(p));
    tally.record(missing + count(p), what + format(" on dtype %d -> %d", int(dtype), int(p.result_dtype)));
  }

  Buffer dense(int64_t rows, int64_t columns) const {
    return random_numbers(dtype, s.matrices * rows * columns);
  }

  // So many numbers of entries for each matrix. They are few, so that they often agree.
  Buffer numbers(int64_t count) const {
    const Buffer buffer = allocate(4 * s.matrices * count);
    for_each(s.matrices * count, [to = static_cast<int32_t*>(buffer.get()), seed = new_seed(),
                                  most = std::min(5 + s.entries / 500, s.entries)] __device__(int64_t i) {
      to[i] = scramble(seed + i) % std::max(1, most);
    });
    return buffer;
  }

  void product(int m, Plan plan, bool relu, Reduce reduce = Reduce::kSum) const {
    const int sharers = m % 2 ? 1 : s.sharers;
    const Buffer x = dense(s.columns, m), values = random_values(pattern.job, dtype, sharers);
    const bool sums = reduce == Reduce::kSum, follows = reduce == Reduce::kWinners;
    const Buffer winners = sums ? nullptr : numbers(int64_t{follows ? s.columns : s.rows} * m),
                 order = follows ? numbers(pattern.job.first.nse) : nullptr;
    const Spmm p = {pattern.in(dtype, plan.items_per_thread % 3 ? dtype : acc_dtype(dtype), {}),
                    m,
                    x.get(),
                    values.get(),
                    Divisor(sharers),
                    relu,
                    reduce,
                    static_cast<int32_t*>(winners.get()),
                    static_cast<int32_t*>(order.get())};
    const Buffer scratch = allocate(scratch_bytes(p, plan.path_tile()));
    check(
        p, int64_t{s.rows} * m,
        format("%d tokens, ReLU %d, reduction %d, ", m, relu, int(reduce)) + describe(plan),
        [&](const Spmm& job) { return spmm(job, plan, device, scratch.get(), nullptr); },
        [](const Spmm& job) { return wrong_results(job); });
  }

  void sampled_product(int m, Plan plan, bool of_winners = false) const {
    const int planes = 1 + plan.items_per_thread % 3;
    const Buffer a = dense(s.rows, m), b = dense(s.columns, m);
    const Buffer winners = of_winners ? numbers(int64_t{s.rows} * m) : nullptr;
    const Sddmm p = {pattern.in(dtype, planes == 1 ? dtype : acc_dtype(dtype), {}),
                     m,
                     planes,
                     a.get(),
                     b.get(),
                     static_cast<int32_t*>(winners.get())};
    check(
        p, int64_t{planes} * p.first.nse,
        format("sampled, %d tokens, winners %d, ", m, of_winners) + describe(plan),
        [&](const Sddmm& job) { return sddmm(job, plan, nullptr); },
        [](const Sddmm& job) { return wrong_results(job); });
  }

  void rowwise(bool totals, Plan plan) const {
    const Buffer values = random_values(pattern.job, dtype);
    if (!totals) mask_some(values.get(), dtype, int64_t{s.matrices} * pattern.job.first.nse);
    const Softmax p = {pattern.in(dtype, dtype, {}), totals, values.get()};
    const Buffer scratch = allocate(scratch_bytes(p, plan.path_tile()));
    check(
        p, p.first.nse, (totals ? "totals, " : "softmax, ") + describe(plan),
        [&](const Softmax& job) { return softmax(job, plan, device, scratch.get(), nullptr); },
        [](const Softmax& job) { return wrong_results(job); });
  }

  void conversion(bool expands) const {
    const Buffer source = expands ? random_values(pattern.job, dtype) : dense(s.rows, s.columns);
    const Conversion p = {pattern.in(dtype, dtype, {}), source.get()};
    check(
        p, expands ? int64_t{s.rows} * s.columns : p.first.nse, expands ? "expand" : "pick",
        [&](const Conversion& job) { return (expands ? expand : pick)(job, nullptr); },
        [&](const Conversion& job) {
          return wrong_entries(job, expands, s.lengths == Lengths::kOneRow ? 13 : 1);
        });
  }

  // Makes stretches of values -inf, some as long as a whole tile.
  static void mask_some(void* values, DType dtype, int64_t count) {
    for_each(count, [=] __device__(int64_t i) {
      if (i % 37 < 9 || i % 3000 >= 2300) write(values, dtype, i, -INFINITY);
    });
  }
};

}  // namespace

int main(int argc, char** argv) {
  Tally tally(argc, argv);
  const Device device = crowded_device();
  using L = Lengths;
  const Shape shapes[] = {
      {1, 1, 1, 1, 1, L::kEven},
      {2, 1, 3, 5, 0, L::kEven, 4},
      {4, 2, 37, 21, 300, L::kEven, 3},
      {1, 1, 256, 64, 256 * 6, L::kEven, 600},
      {2, 2, 700, 300, 5000, L::kPowerLaw, 1},
      {1, 1, 9000, 24, 700, L::kPowerLaw},
      {1, 1, 12, 17000, 11000, L::kOneRow, 5000},
      {3, 1, 1100, 328, 24000, L::kPowerLaw, 0, /*repeats=*/false},
      {1, 1, 300000, 50, 200000, L::kOneRow},
  };
  const std::pair<int, Plan> products[] = {{1, {1, 1}},    {1, {1, 7}},   {1, {1, 3}},  {1, {1, 16}},
                                           {2, {1, 5}},    {3, {4, 9}},   {8, {1, 16}}, {8, {2, 3}},
                                           {24, {4, 7}},   {47, {8, 15}}, {47, {2, 1}}, {64, {8, 63}},
                                           {72, {16, 11}}, {40, {32, 6}}, {9, {32, 1}}, {264, {32, 512}}};
  const std::pair<int, Plan> in_subwarps[] = {
      {1, {1, 4, 1}},  {1, {1, 6, 8}},   {1, {1, 16, 4}},   {1, {1, 16, 32}},   {1, {1, 32, 32}},
      {2, {8, 32, 8}}, {24, {8, 7, 16}}, {47, {8, 15, 32}}, {64, {8, 128, 32}}, {136, {8, 12, 8}}};
  for (const Shape& s : shapes) {
    if (kEmulated && s.rows + s.entries > 20000) continue;
    const Pattern pattern = random_pattern(s),
                  corrupt[] = {corrupt_pattern(s, false), corrupt_pattern(s, true)};
    for (const DType dtype : {DType::kBF16, DType::kF16, DType::kF32, DType::kF64}) {
      const Checker checker = {s,     dtype,   device,
                               tally, pattern, argc > 2 ? nullptr : &corrupt[int(dtype) % 2]};
      for (const auto& [m, plan] : products) {
        for (const bool relu : {false, true}) {
          if (tally.wants_next()) checker.product(m, plan, relu);
        }
        if (tally.wants_next()) checker.sampled_product(m, plan);
        for (const Reduce reduce : {Reduce::kMax, Reduce::kMin, Reduce::kWinners}) {
          if (size_of(dtype) > 2 && tally.wants_next()) checker.product(m, plan, false, reduce);
        }
        if (size_of(dtype) > 2 && tally.wants_next()) checker.sampled_product(m, plan, true);
        for (const bool totals : {false, true}) {
          if (m == 1 && tally.wants_next()) checker.rowwise(totals, plan);
        }
      }
      for (const auto& [m, plan] : in_subwarps) {
        for (const bool relu : {false, true}) {
          if (s.entries < 100000 && tally.wants_next()) checker.product(m, plan, relu);
        }
      }
      for (const bool expands : {false, true}) {
        if (tally.wants_next()) checker.conversion(expands);
      }
    }
    tally.report(format("%d x [%d, %d] with %d entries", s.matrices, s.rows, s.columns, s.entries));
  }
  return tally.status();
}
