// Times every plan for the products named on standard input, one "m k n" a line, and prints CSV.
// The constants in ffi/semi/cuda_plan.cc come from its output. A time is the median of replays of a CUDA
// graph whose weights together overflow L2. `time_plans portable` times the portable kernels.
#include <algorithm>
#include <chrono>
#include <thread>

#include "case.cuh"

using namespace jaxsparse;
using namespace jaxsparse::semi;

namespace {

float microseconds(Case& test, const std::vector<Weight>& weights, int calls, const Plan& plan,
                   const Device& device) {
  cudaStream_t stream;
  cudaGraph_t graph;
  cudaGraphExec_t replay;
  cudaEvent_t marks[4];
  MUST(cudaStreamCreate(&stream));
  MUST(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  for (int i = 0; i < calls; ++i) MUST(matmul(test.with(weights[i % weights.size()]), plan, device, stream));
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
  return 1e3 * times[1] / calls;
}

}  // namespace

int main(int argc, char**) {
  const bool portable = argc > 1;
  Device device;
  MUST(current_device(&device));
  std::printf("m,k,n,kernel,features,tokens,depth,split,stages,paired,chosen,us\n");
  std::vector<Weight> weights;
  Shape shape = {1, Divisor(1), 0, 0};
  for (int m, k, n; std::scanf("%d %d %d", &m, &k, &n) == 3;) {
    if (k != shape.k || n != shape.n) {
      shape.k = k, shape.n = n, weights.clear();
      while (weights.size() < 4 || (weights.size() < 100 && weights.size() * 1.125 * k * n < 2.5e8))
        weights.emplace_back(shape, DType::kBF16);
    }
    Case test(shape, m, DType::kBF16, {nullptr, nullptr, DType::kBF16, DType::kBF16, Activation::kNone});
    const std::string chosen = describe(choose_plan(test.with(weights[0]), device, portable));
    const int calls = m > 512 ? 4 : std::max<int>(weights.size(), 12);
    for (const Plan& plan : portable ? portable_plans() : hopper_plans(test.p, device)) {
      if (test.check(plan, device, test.results() / 1000 | 1)) {
        std::fprintf(stderr, "wrong result: %s on [%d, %d] @ [%d, %d]\n", describe(plan).c_str(), m, k, k, n);
        return 1;
      }
      std::printf("%d,%d,%d,%s,%d,%.2f\n", m, k, n, describe(plan).c_str(), describe(plan) == chosen,
                  microseconds(test, weights, calls, plan, device));
    }
  }
}
