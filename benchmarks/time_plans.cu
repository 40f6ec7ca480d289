// Times every plan for the products named on standard input, one "m k n" a line, and prints CSV.
// The constants in ffi/semi/cuda_plan.cc come from its output. A time is the median of replays of a CUDA
// graph whose weights together overflow L2. `time_plans portable` and `time_plans float32` time those
// kernels.
#include <algorithm>
#include <chrono>
#include <thread>

#include "case.cuh"

using namespace jaxsparse;
using namespace jaxsparse::semi;

namespace {

float microseconds(Case& test, const std::vector<Weight>& weights,
                   const std::vector<std::shared_ptr<void>>& results, const Plan& plan,
                   const Device& device) {
  cudaStream_t stream;
  cudaGraph_t graph;
  cudaGraphExec_t replay;
  cudaEvent_t marks[4];
  MUST(cudaStreamCreate(&stream));
  MUST(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  for (size_t i = 0; i < results.size(); ++i) {
    Matmul p = test.with(weights[i % weights.size()]);
    p.out.y = results[i].get();
    MUST(matmul(p, plan, device, stream));
  }
  MUST(cudaStreamEndCapture(stream, &graph));
  MUST(cudaGraphInstantiate(&replay, graph));
  for (cudaEvent_t& mark : marks) MUST(cudaEventCreate(&mark));
  for (cudaEvent_t& mark : marks) {
    MUST(cudaGraphLaunch(replay, stream));
    MUST(cudaEventRecord(mark, stream));
  }
  MUST(cudaStreamSynchronize(stream));
  float times[3];
  for (int i = 0; i < 3; ++i) MUST(cudaEventElapsedTime(&times[i], marks[i], marks[i + 1]));
  for (cudaEvent_t& mark : marks) cudaEventDestroy(mark);
  cudaGraphExecDestroy(replay), cudaGraphDestroy(graph), cudaStreamDestroy(stream);
  std::sort(times, times + 3);
  // Rest for as long again, so that no plan inherits a throttled clock.
  if (test.p.m > 256) std::this_thread::sleep_for(std::chrono::duration<float, std::milli>(4 * times[1]));
  return 1e3 * times[1] / results.size();
}

}  // namespace

int main(int argc, char** argv) {
  const bool portable = argc > 1;
  const DType dtype = portable && argv[1] == std::string("float32") ? DType::kF32 : DType::kBF16;
  Device device;
  MUST(current_device(&device));
  std::printf("m,k,n,kernel,features,tokens,depth,split,stages,paired,chosen,us\n");
  std::vector<Weight> weights;
  Shape shape = {1, Divisor(1), 0, 0};
  for (int m, k, n; std::scanf("%d %d %d", &m, &k, &n) == 3;) {
    if (k != shape.k || n != shape.n) {
      shape.k = k, shape.n = n, weights.clear();
      while (weights.size() < 4 || (weights.size() < 100 && weights.size() * 1.125 * k * n < 2.5e8))
        weights.emplace_back(shape, dtype);
    }
    Case test(shape, m, dtype, {nullptr, nullptr, dtype, dtype, Activation::kNone});
    const std::string chosen = describe(choose_plan(test.with(weights[0]), device, portable));
    std::vector<std::shared_ptr<void>> results(
        m > 512 ? 4 : std::max<int>(weights.size(), 12));  // one a call, so that they too leave L2
    for (auto& result : results) result = allocate(test.results() * size_of(dtype));
    for (const Plan& plan : portable ? portable_plans(dtype) : hopper_plans(test.p, device)) {
      if (test.check(plan, device, test.results() / 1000 | 1)) {
        std::fprintf(stderr, "wrong result: %s on [%d, %d] @ [%d, %d]\n", describe(plan).c_str(), m, k, k, n);
        return 1;
      }
      std::printf("%d,%d,%d,%s,%d,%.2f\n", m, k, n, describe(plan).c_str(), describe(plan) == chosen,
                  microseconds(test, weights, results, plan, device));
    }
  }
}
