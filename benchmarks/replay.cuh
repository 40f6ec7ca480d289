// What the programs that time kernels without JAX share.
#pragma once

#include <algorithm>
#include <chrono>
#include <functional>
#include <iostream>
#include <sstream>
#include <thread>

#include "support.cuh"

namespace jaxsparse {

// Per call of run(i, stream), for each i below `calls`: the median of so many replays, after one to warm up.
inline float microseconds(int calls, bool rest, const std::function<cudaError_t(int, cudaStream_t)>& run,
                          int replays = 3) {
  cudaStream_t stream;
  cudaGraph_t graph;
  cudaGraphExec_t replay;
  std::vector<cudaEvent_t> marks(replays + 1);
  MUST(cudaStreamCreate(&stream));
  MUST(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  for (int i = 0; i < calls; ++i) MUST(run(i, stream));
  MUST(cudaStreamEndCapture(stream, &graph));
  MUST(cudaGraphInstantiate(&replay, graph));
  for (cudaEvent_t& mark : marks) MUST(cudaEventCreate(&mark));
  for (cudaEvent_t& mark : marks) {
    MUST(cudaGraphLaunch(replay, stream));
    MUST(cudaEventRecord(mark, stream));
  }
  MUST(cudaStreamSynchronize(stream));
  std::vector<float> times(replays);
  for (int i = 0; i < replays; ++i) MUST(cudaEventElapsedTime(&times[i], marks[i], marks[i + 1]));
  for (cudaEvent_t& mark : marks) cudaEventDestroy(mark);
  cudaGraphExecDestroy(replay), cudaGraphDestroy(graph), cudaStreamDestroy(stream);
  std::sort(times.begin(), times.end());
  const float median = times[replays / 2];
  // Rest for as long again, so that no plan inherits a throttled clock.
  if (rest) std::this_thread::sleep_for(std::chrono::duration<float, std::milli>((replays + 1) * median));
  return 1e3 * median / calls;
}

inline DType dtype_named(const std::string& name) {
  const std::vector<std::string> names = {"bf16", "f16", "f32", "f64", "i8", "f8", "i32", "i4"};
  const auto found = std::find(names.begin(), names.end(), name);
  if (found == names.end()) std::fprintf(stderr, "unknown dtype: %s\n", name.c_str()), std::exit(1);
  return DType(found - names.begin());
}

}  // namespace jaxsparse
