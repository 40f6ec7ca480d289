// Times every plan for the products named on standard input, and prints CSV. A line for a plan that a cost
// model weighs ends with its class and terms, for fit_plans.py. A time is the median of replays of a CUDA
// graph whose weights together overflow L2. Each line of input is one of these, with dtypes from bf16, f16,
// f32, f64, i8, f8 and i4:
//   semi      x-dtype values-dtype m k n [group-size]
//   portable  x-dtype values-dtype m k n [side density]
//   block     x-dtype values-dtype m k n side density
//   block_t   x-dtype values-dtype m k n side density    each block stored with k last
//   bitmap    x-dtype values-dtype m k n 0 density
//   sampled   dtype dtype m k n side density
#include <tuple>

#include "bitmap/cost_model.h"
#include "bitmap_case.cuh"
#include "block/cost_model.h"
#include "block_case.cuh"
#include "replay.cuh"
#include "semi/cost_model.h"
#include "semi_case.cuh"

using namespace jaxsparse;

namespace {

template <typename Product, typename Plan>
std::string describe_terms(const Product& p, const Plan& plan, const Device& device) {
  std::string text = format(",%d,", cost_class(p, plan));
  for (const auto& sum : cost_terms(p, plan, device)) {
    for (const double term : sum) text += format(" %.5g", term);
  }
  return text;
}

// Where a job writes, and how many elements.
template <typename Product>
std::tuple<void*, DType, int64_t> result_of(const Product& p) {
  return {p.out.y, p.out.dtype, int64_t{p.m} * p.n};
}

std::tuple<void*, DType, int64_t> result_of(const block::Sampled& p) {
  return {p.values, p.values_dtype, int64_t{p.walk.blocks} * p.height * p.width};
}

// Checks the first result against an exact sum. That is slow, so it compares the later ones with the first.
class Checker {
 public:
  template <typename Job, typename Run>
  bool is_right(const Job& job, Run run) {
    const auto [data, dtype, count] = result_of(job);
    MUST(cudaMemset(data, 0xFF, count * size_of(dtype)));
    MUST(run());
    if (first_) return !count_far(first_.get(), data, dtype, count);
    if (wrong_results(job, count / 1000 | 1)) return false;
    first_ = allocate(count * size_of(dtype));
    MUST(cudaMemcpy(first_.get(), data, count * size_of(dtype), cudaMemcpyDeviceToDevice));
    return true;
  }

  // Two results may round to neighbours, from sums that differ in their last bits.
  static unsigned count_far(const void* a, const void* b, DType dtype, int64_t count) {
    return count_wrong(count, count / 100000 | 1, [=] __device__(int64_t i) -> bool {
      return !(fabs(read(a, dtype, i) - read(b, dtype, i)) <= 0x1p-7 * fabs(read(a, dtype, i)) + 0.01);
    });
  }

 private:
  Buffer first_;
};

struct Request {
  std::string line, product;
  Kind kind;
  int m, k, n, side = 0, group_size = 0;
  double density = 0.5;

  int copies() const {
    const double bytes = density * k * n * bits_of(kind.values_dtype) / 8 + 2.0 * m * n;
    return std::clamp(1.3e8 / bytes, m > 2048 ? 2.0 : m > 512 ? 4.0 : 10.0, 48.0);
  }

  // Checks and times each plan on each of `jobs`. Every job has a result of its own, so those too leave L2.
  // A short trial finds the plans that are far behind, and their times are scaled from it. note(plan) ends
  // each line.
  template <typename Job, typename Plan, typename Run, typename Note>
  void time(const std::vector<Job>& jobs, const std::vector<Plan>& plans, const Plan& chosen, Run run,
            Note note) const {
    constexpr float kFarBehind = 1.2;
    const auto measure = [&](const Plan& plan, int calls, int replays) {
      return microseconds(
          calls, m > 256, [&](int i, cudaStream_t stream) { return run(jobs[i], plan, stream); }, replays);
    };
    Checker checker;
    std::vector<std::pair<float, Plan>> trials;
    for (const Plan& plan : plans) {
      if (checker.is_right(jobs[0], [&] { return run(jobs[0], plan, nullptr); })) {
        trials.emplace_back(measure(plan, ceil_div(jobs.size(), 3), 1), plan);
      } else {
        std::printf("%s,%s,wrong\n", line.c_str(), describe(plan).c_str());
      }
    }
    std::sort(trials.begin(), trials.end(), [](const auto& a, const auto& b) { return a.first < b.first; });
    float scale = 1;
    for (const auto& [trial, plan] : trials) {
      const bool is_chosen = describe(plan) == describe(chosen), near = trial < kFarBehind * trials[0].first;
      const float time = near || is_chosen ? measure(plan, jobs.size(), 3) : scale * trial;
      if (near) scale = time / trial;
      std::printf("%s,%s,%s,%.2f%s\n", line.c_str(), describe(plan).c_str(), is_chosen ? "chosen" : "", time,
                  note(plan).c_str());
    }
  }
};

void time_semi(const Request& r, const Device& device) {
  using namespace semi;
  Matmul p = {{1, Divisor(1), r.k, r.n}, {}, r.m};
  const Operands operands(p, r.kind);
  std::vector<Matmul> jobs;
  std::vector<Buffer> kept;
  for (int i = 0; i < r.copies(); ++i) {
    const Weight weight = random_weight(p, p.values_dtype, /*corrupt=*/false, r.group_size);
    kept.insert(kept.end(), {weight.values, weight.meta, weight.scales, allocate(operands.y_bytes)});
    p.out.y = kept.back().get();
    jobs.push_back(weight.in(p));
  }
  const bool portable = r.product == "portable" || size_of(p.dtype) > 2;
  const int64_t scratch_size = hopper_scratch_bytes(1, r.m, r.k, r.n, device.multiprocessors);
  const Buffer scratch = allocate(scratch_size);
  const auto plans = portable ? portable_plans(p) : hopper_plans(p, device, scratch_size);
  r.time(
      jobs, plans, choose_plan(p, device, portable, scratch_size),
      [&](const Matmul& job, const Plan& plan, cudaStream_t stream) {
        return matmul(job, plan, device, scratch.get(), stream);
      },
      [&](const Plan& plan) { return portable ? "" : describe_terms(p, plan, device); });
}

void time_block(const Request& r, const Device& device) {
  using namespace block;
  Matmul p = {1, r.m, r.k, r.n, r.side, r.side, r.product == "block_t"};
  const Operands operands(p, r.kind);
  const Buffer scratch = allocate(cuda_scratch_bytes(p)), b = random_numbers(p.dtype, int64_t{r.m} * r.n);
  std::vector<Matmul> jobs;
  std::vector<Sampled> samples;
  std::vector<Buffer> kept;
  for (int i = 0; i < r.copies(); ++i) {
    const Pattern pattern = random_pattern(1, 1, ceil_div(r.n, r.side), ceil_div(r.k, r.side), r.density,
                                           !p.k_last, /*extremes=*/false);
    p.walk = pattern.walk;
    const Buffer values = random_values(p), y = allocate(operands.y_bytes);
    kept.insert(kept.end(), {pattern.indptr, pattern.indices, pattern.order, values, y});
    p.values = values.get(), p.out.y = y.get();
    jobs.push_back(p);
    samples.push_back({1, r.m, r.k, r.n, r.side, r.side, true, false, false, p.dtype, p.dtype, p.x, b.get(),
                       values.get(), p.walk});
  }
  const bool portable = r.product == "portable";
  const auto without_general = [&](std::vector<Plan> plans) {
    return std::vector<Plan>(plans.begin() + (plans.size() > 1), plans.end());
  };
  if (r.product == "sampled") {
    return r.time(samples, without_general(every_plan(samples[0], device)),
                  choose_plan(samples[0], device, false), sampled, [](const Plan&) { return std::string(); });
  }
  Device older = device;
  older.hopper = false;
  const auto weighed = portable ? std::vector<Plan>() : hopper_plans(p, device);
  r.time(
      jobs, weighed.empty() ? without_general(every_plan(p, older)) : weighed,
      choose_plan(p, device, portable),
      [&](const Matmul& job, const Plan& plan, cudaStream_t stream) {
        return matmul(job, plan, device, scratch.get(), stream);
      },
      [&](const Plan& plan) { return weighed.empty() ? "" : describe_terms(p, plan, device); });
}

void time_bitmap(const Request& r, const Device& device) {
  using namespace bitmap;
  Matmul p = {{1, Divisor(1), r.k, r.n}, {}, r.m};
  const Operands operands(p, r.kind);
  std::vector<Job> jobs;
  std::vector<Buffer> kept;
  const Weight first = random_weight(p, p.values_dtype, {1 - r.density});
  for (int i = 0; i < r.copies(); ++i) {
    const Weight weight = first.copy();
    p.out.y = kept.emplace_back(allocate(operands.y_bytes)).get();
    jobs.push_back({weight.in(p), weight});
  }
  r.time(jobs, hopper_plans(p, device), choose_plan(p, device, false), matmul,
         [&](const Plan& plan) { return describe_terms(p, plan, device); });
}

}  // namespace

int main() {
  Device device;
  MUST(current_device(&device));
  for (Request r; std::getline(std::cin, r.line); r = {}) {
    std::string x, values;
    std::istringstream(r.line) >> r.product >> x >> values >> r.m >> r.k >> r.n >> r.side >> r.density;
    if (r.product == "semi" || values == "i4") r.group_size = std::exchange(r.side, 0);
    const DType dtype = dtype_named(x), y = size_of(dtype) == 1 ? DType::kBF16 : dtype;
    r.kind = {dtype,
              dtype_named(values),
              y,
              y,
              false,
              Activation::kNone,
              size_of(dtype_named(values)) == 1 && !r.group_size};
    (r.product == "bitmap" ? time_bitmap : r.side ? time_block : time_semi)(r, device);
  }
}
