// Times the plans for the ragged products named on standard input, and prints CSV. Rows go to groups at
// random, and the most wanted group gets three times the share of the least. Each line of input is one of
// these:
//   semi      values-dtype groups m k n [group-size]
//   bitmap    values-dtype groups m k n
//   backward  values-dtype groups m k n
#include <cmath>
#include <map>

#include "ragged_case.cuh"
#include "replay.cuh"

using namespace jaxsparse;

namespace {

struct Request {
  std::string line, product;
  Kind kind;
  int groups, m, k, n, group_size = 0;

  Grouping grouping() const {
    std::vector<int32_t> sizes(groups);
    for (int row = 0; row < m; ++row)
      ++sizes[int(groups * (std::sqrt(1 + 8 * (scramble(row) * 0x1p-32)) - 1) / 2)];
    return {sizes, m};
  }

  // The weights of one call overflow L2.
  template <typename Run, typename Wrong>
  void time(const std::string& plan, bool chosen, Run run, Wrong wrong) const {
    const float time =
        microseconds(2, m > 256 * groups, [&](int, cudaStream_t stream) { return run(stream); }, 3);
    std::printf("%s,%s,%s,%s\n", line.c_str(), plan.c_str(), chosen ? "chosen" : "",
                chosen && wrong() ? "wrong" : format("%.1f", time).c_str());
  }

  // Times the plans that plain products weigh for about as many tokens as a group has.
  template <typename Product, typename Plan, typename Plans, typename Run, typename Wrong>
  void time_near(const Product& p, const Plan& chosen, Plans plans_of, Run run, Wrong wrong) const {
    std::map<std::string, Plan> plans = {{describe(chosen), chosen}};
    for (const double share : {0.5, 1.0, 1.5, 2.0}) {
      Product even = evened(p);
      even.m = std::max(1.0, even.m * share);
      for (const Plan& plan : plans_of(even)) plans.emplace(describe(plan), plan);
    }
    microseconds(20, false, [&](int, cudaStream_t stream) { return run(chosen, stream); });  // wakes the GPU
    for (const auto& [name, plan] : plans) {
      if (run(plan, nullptr) == cudaSuccess)  // and not refused for want of memory
        time(name, name == describe(chosen), [&](cudaStream_t stream) { return run(plan, stream); }, wrong);
      cudaGetLastError();
    }
  }
};

constexpr int kStride = 10007;

void time_semi(const Request& r, const Device& device) {
  using namespace semi;
  const Grouping grouping = r.grouping();
  Matmul p = {{r.groups, Divisor(1), r.k, r.n}, {}, r.m};
  const Buffer scratch = grouping.apply_to(p);
  const Operands operands(p, r.kind, /*planes=*/1);
  const Weight weight = random_weight(p, p.values_dtype, /*corrupt=*/false, r.group_size);
  weight.in(p);
  if (r.product == "semi") {
    return r.time_near(
        p, choose_plan(p, device, false, 0),
        [&](const Matmul& even) {
          std::vector<Plan> plans = hopper_plans(even, device, 0);
          for (Plan plan : std::vector<Plan>(plans)) {
            for (int more = 1; more < 4 && plan.kernel == Kernel::kSplitK; ++more)
              ++plan.stages, plans.push_back(plan);
          }
          return plans;
        },
        [&](const Plan& plan, cudaStream_t stream) { return matmul(p, plan, device, nullptr, stream); },
        [&] {
          return grouping.wrong_rows(p, p.k, p.n,
                                     [](const Matmul& own) { return wrong_results(own, kStride); });
        });
  }
  const Buffer b = random_numbers(p.dtype, int64_t{r.m} * r.n);
  const Buffer y = allocate(2 * std::max(int64_t{r.m} * r.k, p.values_offset(r.groups)));
  p.out.y = y.get();
  r.time(
      "sampled", true, [&](cudaStream_t stream) { return ragged_sampled(p, b.get(), device, stream); },
      [&] { return wrong_sampled(p, b.get(), grouping, kStride); });
  p.x = b.get();
  for (const TileShape& tile : transposed_tiles()) {
    r.time(
        format("transposed,%d", tile.tokens), tile.tokens == ragged_tokens(p, transposed_tiles()),
        [&](cudaStream_t stream) { return ragged_transposed(p, tile.tokens, device, stream); },
        [&] {
          return grouping.wrong_rows(p, p.n, p.k,
                                     [](const Matmul& own) { return wrong_transposed(own, kStride); });
        });
  }
}

void time_bitmap(const Request& r, const Device& device) {
  using namespace bitmap;
  const Grouping grouping = r.grouping();
  Matmul p = {{r.groups, Divisor(1), r.k, r.n}, {}, r.m};
  const Buffer scratch = grouping.apply_to(p);
  const Operands operands(p, r.kind, /*planes=*/1);
  const Weight weight = random_weight(p, p.values_dtype, {0.5});
  r.time_near(
      p, choose_plan(weight.in(p), device, false),
      [&](const Matmul& even) { return hopper_plans(even, device); },
      [&](const Plan& plan, cudaStream_t stream) { return matmul(p, plan, stream); },
      [&] {
        return grouping.wrong_rows(p, p.k, p.n,
                                   [&](const Matmul& own) { return wrong_results(own, weight, kStride); });
      });
}

}  // namespace

int main() {
  Device device;
  MUST(current_device(&device));
  for (Request r; std::getline(std::cin, r.line); r = {}) {
    std::string values;
    std::istringstream(r.line) >> r.product >> values >> r.groups >> r.m >> r.k >> r.n >> r.group_size;
    const DType x = DType::kBF16, dtype = dtype_named(values);
    r.kind = {x, dtype, x, x, false, Activation::kNone, size_of(dtype) == 1 && !r.group_size};
    (r.product == "bitmap" ? time_bitmap : time_semi)(r, device);
    std::fflush(stdout);
  }
}
