// Times plans of the CSR kernels for the jobs named on standard input, and prints CSV. The rules
// in jaxsparse/_src/formats/csr/plan.py are fitted to its output. A time is the median of replays of a CUDA
// graph. Each line is
//   matmul|sampled|softmax|totals|expand|pick  bf16|f16|f32|f64  rows columns entries  even|power|one  tokens
#include <map>

#include "csr_case.cuh"
#include "replay.cuh"

using namespace jaxsparse;
using namespace jaxsparse::csr;

namespace {

struct Request {
  std::string line, kernel;
  DType dtype;
  int m = 1;

  // Groups that take from 64 bytes of tokens to all of them, in merge-path tiles of several lengths or in
  // subwarps.
  std::vector<Plan> plans() const {
    std::vector<Plan> all;
    const int bytes = m * size_of(dtype);
    for (int lanes = 1; lanes <= 32; lanes *= 2) {
      if (16 * lanes < std::min(64, bytes) ||
          (lanes > 1 && (bytes % 16 ? 2 * lanes >= m : 8 * lanes >= bytes)))
        continue;
      for (int items_per_thread = 1; items_per_thread <= 16 * lanes;
           items_per_thread += lanes == 1 ? 1 : items_per_thread + 1) {
        if (items_per_thread >= lanes / 2) all.push_back({lanes, items_per_thread});
      }
    }
    const int lanes = m == 1 ? 1 : kSubwarpLanes;
    for (int subwarp = lanes; subwarp <= 32 && kernel == "matmul"; subwarp *= 2) {
      for (const int items_per_thread : {16, 32, 64, 128})
        all.push_back({lanes, m == 1 ? items_per_thread / 4 : items_per_thread, subwarp});
    }
    return all;
  }

  template <typename Run, typename Wrong>
  void time(const std::string& plan, Run run, Wrong wrong) const {
    MUST(run(nullptr));
    const float time = microseconds(10, false, [&](int, cudaStream_t stream) { return run(stream); });
    std::printf("%s,%s,%s\n", line.c_str(), plan.c_str(), wrong() ? "wrong" : format("%.2f", time).c_str());
  }
};

void time_request(const Request& r, const Pattern& pattern, const Device& device) {
  const Rows& rows = pattern.job.first;
  const DType wide = acc_dtype(r.dtype);
  const auto dense = [&](int64_t height, int64_t width) { return random_numbers(r.dtype, height * width); };
  const Buffer values = random_values(pattern.job, r.dtype), x = dense(rows.columns, r.m),
               y = dense(rows.rows, r.m);
  const Buffer planes = allocate(8 * int64_t{rows.nse} * size_of(wide));
  constexpr int kStride = 100003;  // of the results that are checked
  if (r.kernel == "expand" || r.kernel == "pick") {
    const bool expands = r.kernel == "expand";
    const Buffer whole = dense(rows.rows, rows.columns);
    const Conversion p = {pattern.in(r.dtype, r.dtype, expands ? whole : planes),
                          (expands ? values : whole).get()};
    return r.time(
        "", [&](cudaStream_t stream) { return (expands ? expand : pick)(p, stream); },
        [&] { return wrong_entries(p, expands, kStride); });
  }
  for (const Plan plan : r.plans()) {
    if (r.kernel == "matmul") {
      const Spmm p = {pattern.in(r.dtype, r.dtype, y), r.m, x.get(), values.get(), Divisor(1)};
      const Buffer scratch = allocate(scratch_bytes(p, plan.path_tile()));
      r.time(
          describe(plan), [&](cudaStream_t stream) { return spmm(p, plan, device, scratch.get(), stream); },
          [&] { return wrong_results(p, kStride); });
    } else if (r.kernel == "sampled") {
      for (int count = 1; count <= 8 && (count == 1 || 16 * plan.lanes * count <= r.m * size_of(r.dtype));
           count *= 2) {
        const Sddmm p = {pattern.in(r.dtype, count > 1 ? wide : r.dtype, planes), r.m, count, y.get(),
                         x.get()};
        r.time(
            describe(plan) + format(" in %d planes", count),
            [&](cudaStream_t stream) { return sddmm(p, plan, stream); },
            [&] { return wrong_results(p, kStride); });
      }
    } else {
      const Softmax p = {pattern.in(r.dtype, r.dtype, planes), r.kernel == "totals", values.get()};
      const Buffer scratch = allocate(scratch_bytes(p, plan.path_tile()));
      r.time(
          describe(plan),
          [&](cudaStream_t stream) { return softmax(p, plan, device, scratch.get(), stream); },
          [&] { return wrong_results(p, kStride); });
    }
  }
}

}  // namespace

int main() {
  Device device;
  MUST(current_device(&device));
  std::map<std::tuple<int, int, int, std::string>, Pattern> patterns;
  for (Request r; std::getline(std::cin, r.line); r = {}) {
    std::string dtype, lengths;
    Shape s = {1, 1};
    std::istringstream(r.line) >> r.kernel >> dtype >> s.rows >> s.columns >> s.entries >> lengths >> r.m;
    s.lengths = lengths == "even"    ? Lengths::kEven
                : lengths == "power" ? Lengths::kPowerLaw
                                     : Lengths::kOneRow;
    s.repeats = r.kernel != "expand", r.dtype = dtype_named(dtype);
    const auto key = std::tuple(s.rows, s.columns, s.entries, lengths + char(s.repeats));
    if (!patterns.count(key)) patterns.emplace(key, random_pattern(s));
    time_request(r, patterns.at(key), device);
  }
}
