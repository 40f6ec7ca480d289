// Times every plan for the products named on standard input, and prints CSV. A line for a Hopper 2:4 plan
// ends with its cost class and terms, for fit_plans.py. A time is the median of replays of a CUDA graph whose
// weights together overflow L2. Each line of input is one of these, with dtypes from bf16, f16, f32, f64, i8
// and f8:
//   semi      x-dtype values-dtype m k n
//   portable  x-dtype values-dtype m k n
//   block     x-dtype values-dtype m k n side density
//   block_t   x-dtype values-dtype m k n side density    each block stored with k last
//   sampled   dtype dtype m k n side density
#include "block_case.cuh"
#include "replay.cuh"
#include "semi/cost_model.h"
#include "semi_case.cuh"

using namespace jaxsparse;

namespace {

struct NoNote {
  template <typename Plan>
  std::string operator()(const Plan&) const {
    return "";
  }
};

struct Request {
  std::string line, product;
  Kind kind;
  int m, k, n, side = 0;
  double density = 0.5;

  int copies() const {
    return m > 512 ? 4 : std::clamp(2.5e8 / (density * k * n * size_of(kind.values_dtype)), 12.0, 100.0);
  }

  // Checks and times each plan on each of `jobs`. Every job has a result of its own, so those too leave L2.
  // note(plan) ends each line.
  template <typename Job, typename Plan, typename Run, typename Note = NoNote>
  void time(const std::vector<Job>& jobs, const std::vector<Plan>& plans, const Plan& chosen, Run run,
            Note note = {}) const {
    for (const Plan& plan : plans) {
      MUST(run(jobs[0], plan, nullptr));
      if (wrong_results(jobs[0], int64_t{m} * n / 1000 | 1)) {
        std::printf("%s,%s,wrong\n", line.c_str(), describe(plan).c_str());
        continue;
      }
      const float time = microseconds(jobs.size(), m > 256,
                                      [&](int i, cudaStream_t stream) { return run(jobs[i], plan, stream); });
      std::printf("%s,%s,%s,%.2f%s\n", line.c_str(), describe(plan).c_str(),
                  describe(plan) == describe(chosen) ? "chosen" : "", time, note(plan).c_str());
    }
  }
};

void time_semi(const Request& r, const Device& device) {
  using namespace semi;
  Matmul p = {{1, Divisor(1), r.k, r.n}, r.m};
  const Operands operands(p, r.kind);
  std::vector<Matmul> jobs;
  std::vector<Buffer> kept;
  for (int i = 0; i < r.copies(); ++i) {
    const Weight weight = random_weight(p, p.values_dtype);
    kept.insert(kept.end(), {weight.values, weight.meta, allocate(operands.y_bytes)});
    p.out.y = kept.back().get();
    jobs.push_back(weight.in(p));
  }
  const bool portable = r.product == "portable" || size_of(p.dtype) > 2;
  const int64_t scratch_size = hopper_scratch_bytes(1, r.m, r.k, r.n, device.multiprocessors);
  const Buffer scratch = allocate(scratch_size);
  const auto plans = portable ? portable_plans(p) : hopper_plans(p, device, scratch_size);
  const auto terms = [&](const Plan& plan) {
    std::string text = format(",%d", cost_class(p, plan));
    for (const auto& sum : portable ? Terms{} : cost_terms(p, plan, device)) {
      for (const double term : sum) text += format(" %.5g", term);
    }
    return portable ? "" : text;
  };
  r.time(
      jobs, plans, choose_plan(p, device, portable, scratch_size),
      [&](const Matmul& job, const Plan& plan, cudaStream_t stream) {
        return matmul(job, plan, device, scratch.get(), stream);
      },
      terms);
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
  const auto without_general = [](std::vector<Plan> plans) {
    return std::vector<Plan>(plans.begin() + (plans.size() > 1), plans.end());
  };
  if (r.product == "sampled")
    return r.time(samples, without_general(every_plan(samples[0], device)),
                  choose_plan(samples[0], device, false), sampled);
  r.time(jobs, without_general(every_plan(p, device)), choose_plan(p, device, false),
         [&](const Matmul& job, const Plan& plan, cudaStream_t stream) {
           return matmul(job, plan, device, scratch.get(), stream);
         });
}

}  // namespace

int main() {
  Device device;
  MUST(current_device(&device));
  for (Request r; std::getline(std::cin, r.line); r = {}) {
    std::string x, values;
    std::istringstream(r.line) >> r.product >> x >> values >> r.m >> r.k >> r.n >> r.side >> r.density;
    const DType dtype = dtype_named(x), y = size_of(dtype) == 1 ? DType::kBF16 : dtype;
    r.kind = {dtype, dtype_named(values), y, y, false, Activation::kNone, size_of(dtype_named(values)) == 1};
    r.side ? time_block(r, device) : time_semi(r, device);
  }
}
