// Runs the ragged products on every plan, with empty and uneven groups, rows to spare that hold NaN, and
// sizes that are not valid.
#include "ragged_case.cuh"

using namespace jaxsparse;
using D = DType;

struct Problem {
  Grouping grouping;
  int k, n;
};

// A plan whose tiles are far too small for these groups is refused for want of scratch, and never chosen.
template <typename Product>
bool has_scratch(const Product& p, const TileShape& tile) {
  const int64_t tiles = most_row_tiles(p.m, p.matrices, tile.tokens) * ceil_div(p.n, tile.features);
  return int64_t(tiles * sizeof(RowTile)) <= p.ragged.scratch_size;
}

void check_semi(const Problem& problem, const Device& device, Tally& tally) {
  using namespace semi;
  const auto& [grouping, k, n] = problem;
  const struct {
    D dtype, values_dtype;
    int group_size = 0;
  } dtypes[] = {{D::kBF16, D::kBF16}, {D::kF16, D::kF16},      {D::kF32, D::kF32},    {D::kBF16, D::kI8},
                {D::kF16, D::kF8},    {D::kBF16, D::kI4, 128}, {D::kF16, D::kI4, 32}, {D::kBF16, D::kI8, 64}};
  for (const auto& [dtype, values_dtype, group_size] : dtypes) {
    const Weight weight =
        random_weight({grouping.stack(), Divisor(1), k, n}, values_dtype, false, group_size);
    for (const Kind& kind : kinds_of(dtype, values_dtype, grouping.m)) {
      Matmul p = {{grouping.groups(), Divisor(1), k, n}, {}, grouping.m};
      const Buffer scratch = grouping.apply_to(p);
      const Operands operands(p, kind, /*planes=*/1);
      grouping.spoil_spare_rows(p.x, k * size_of(dtype));
      std::vector<Plan> plans = {choose_plan(weight.in(p), device, false, 0),
                                 choose_plan(p, device, true, 0)};
      for (const Plan& plan : every_plan(p, device)) {
        if (plan.tail_split == 1 && plan.split_k < 5 && has_scratch(p, plan.tile)) plans.push_back(plan);
      }
      for (const Plan& plan : plans) {
        if (!tally.wants_next()) continue;
        grouping.valid() ? operands.spoil_results() : operands.clear_results();
        MUST(matmul(p, plan, device, nullptr, nullptr));
        tally.record(grouping.wrong_rows(p, k, n, [](const Matmul& own) { return wrong_results(own); }),
                     describe(plan) + " on " + kind.describe());
      }
    }
  }
}

void check_backward(const Problem& problem, const Device& device, Tally& tally) {
  using namespace semi;
  const auto& [grouping, k, n] = problem;
  if (!device.hopper || k % 8 || n % 8 || !grouping.layers.empty()) return;
  for (const D dtype : {D::kBF16, D::kF16}) {
    const int sharers = dtype == D::kF16 ? grouping.groups() : 1;
    Matmul p = {{grouping.groups(), Divisor(sharers), k, n}, {}, grouping.m, dtype, dtype};
    const Weight weight = random_weight(p, dtype);
    const int64_t rows = grouping.m, bytes = 2 * std::max(rows * k, p.values_offset(p.matrices));
    const Buffer scratch = grouping.apply_to(p), a = random_numbers(dtype, rows * k),
                 b = random_numbers(dtype, rows * n);
    const Buffer y = allocate(bytes);
    grouping.spoil_spare_rows(a.get(), 2 * k), grouping.spoil_spare_rows(b.get(), 2 * n);
    weight.in(p), p.out = {y.get(), nullptr, dtype}, p.x = b.get();
    for (const TileShape& tile : transposed_tiles()) {
      if (kEmulated && tile.tokens != 32 && !tally.wants_next()) continue;
      MUST(cudaMemset(y.get(), 0x55, bytes));
      MUST(ragged_transposed(p, tile.tokens, device, nullptr));
      tally.record(grouping.wrong_rows(p, n, k, [](const Matmul& own) { return wrong_transposed(own); }),
                   format("transposed, in tiles of %d", tile.tokens));
    }
    p.x = a.get();
    MUST(cudaMemset(y.get(), 0x55, bytes));
    MUST(ragged_sampled(p, b.get(), device, nullptr));
    tally.record(wrong_sampled(p, b.get(), grouping), "sampled");
  }
}

void check_bitmap(const Problem& problem, const Device& device, Tally& tally) {
  using namespace bitmap;
  const auto& [grouping, k, n] = problem;
  const std::pair<D, D> dtypes[] = {{D::kBF16, D::kBF16}, {D::kF32, D::kF32}, {D::kF16, D::kI8}};
  for (const auto& [dtype, values_dtype] : dtypes) {
    const Weight weight = random_weight({grouping.stack(), Divisor(1), k, n}, values_dtype, {0.5, true});
    for (const Kind& kind : kinds_of(dtype, values_dtype, grouping.m)) {
      Matmul p = {{grouping.groups(), Divisor(1), k, n}, {}, grouping.m};
      const Buffer scratch = grouping.apply_to(p);
      const Operands operands(p, kind, /*planes=*/1);
      grouping.spoil_spare_rows(p.x, k * size_of(dtype));
      std::vector<Plan> plans = {choose_plan(weight.in(p), device, false), choose_plan(p, device, true)};
      for (const Plan& plan : every_plan(p, device)) {
        if (plan.split_k < 5 && has_scratch(p, plan.tile)) plans.push_back(plan);
      }
      for (const Plan& plan : plans) {
        if (!tally.wants_next()) continue;
        grouping.valid() ? operands.spoil_results() : operands.clear_results();
        MUST(matmul(p, plan, nullptr));
        tally.record(
            grouping.wrong_rows(p, k, n, [&](const Matmul& own) { return wrong_results(own, weight); }),
            "bitmap " + describe(plan) + " on " + kind.describe());
      }
    }
  }
}

int main(int argc, char** argv) {
  Tally tally(argc, argv);
  const Device device = crowded_device();
  std::vector<int32_t> many(300);
  for (size_t i = 0; i < many.size(); ++i) many[i] = scramble(i) % 4 ? 0 : scramble(~i) % 5;
  const Problem problems[] = {
      {{{3, 0, 1, 5}, 11}, 64, 80},
      {{{0, 37, 2, 0, 19}, 70, 5}, 144, 272},
      {{{0, 0}, 9}, 32, 16},
      {{{1}, 1}, 8, 8},
      {{{2, 9, 0, 4}, 15}, 67, 21},
      {{{4, 1, 20}, 25, 0, {2, 0, 2}}, 272, 144},
      {{{3, -1, 2}, 8}, 32, 48},
      {{{5, 4}, 8}, 32, 48},
      {{{INT32_MAX, INT32_MAX, 4}, 8}, 32, 48},
      {{{1, 2}, 8, -1}, 32, 48},
      {{many, 200}, 48, 64},
      {{{300, 1, 0, 129, 16, 255}, 720}, 528, 528},
      {{{64, 128, 16}, 208}, 1032, 264},
  };
  for (const Problem& problem : problems) {
    const auto& [grouping, k, n] = problem;
    if (kEmulated && 1.0 * grouping.m * k * n > 2e7) continue;
    check_backward(problem, device, tally), check_semi(problem, device, tally),
        check_bitmap(problem, device, tally);
    tally.report(format("%d rows in %d groups on [%d, %d]", grouping.m, grouping.groups(), k, n));
  }
  return tally.status();
}
