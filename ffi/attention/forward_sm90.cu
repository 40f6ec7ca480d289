// Attention's forward pass on Hopper. A step's softmax runs while the last step's weights meet their values.
#include "attention/pipeline_sm90.cuh"

namespace jaxsparse::attention {
namespace {

template <typename T, int HeadDim>
__global__ void __launch_bounds__(kHopperThreads, 1) attention_forward(const __grid_constant__ Mapped p) {
  Pipeline<T, HeadDim, Pass::kForward> pipe;
  pipe.run(p, [&](int count) {
    float acc[HeadDim / 2] = {}, scores[kTile / 2];
    uint32_t weights[kTile / 16][4];
    Softmax softmax;
    const auto finish_scores = [&](bool last) {
      ptx::pin(scores);
      if (last) pipe.hand_back(pipe.own);
      const Step step = pipe.notes().step;
      mask_keys(scores, p, step, pipe.notes().bits, 0);
      pipe.hand_back(pipe.first), pipe.first.advance();
      softmax.absorb(scores, step, p.scale_base_2());
      ptx::pin(scores);
      // Here, its branch also keeps the assembler from moving the next wait for a product above the softmax.
      if (!last) pipe.first.wait_until_full();
    };
    const auto start_values = [&] {
      softmax.rescale(acc);
      pipe.second.wait_until_full();
      pipe.add(acc, weights, 1);
    };
    const auto finish_values = [&] {
      ptx::wgmma_wait<0>();
      ptx::pin(acc);
      pipe.hand_back(pipe.second), pipe.second.advance();
    };

    if (count == 0) {
      pipe.hand_back(pipe.own);
    } else {
      pipe.first.wait_until_full();
      pipe.score(scores, 0);
      ptx::wgmma_wait<0>();
      finish_scores(count == 1);
      to_operands<T>(weights, scores);
#pragma unroll 1
      for (int left = count - 1; left > 0; --left) {
        pipe.score(scores, 0);
        start_values();
        ptx::wgmma_wait<1>();
        finish_scores(left == 1);
        finish_values();
        to_operands<T>(weights, scores);
      }
      start_values();
      finish_values();
    }
    softmax.finish<T>(p, Task(pipe.task()), acc);
  });
}

}  // namespace

cudaError_t run_forward_sm90(const Scheduled& p, const Device& device, cudaStream_t stream) {
  return with_shape(p, [&](auto type, auto head_dim) {
    using T = decltype(type);
    constexpr int kHeadDim = decltype(head_dim)::value;
    return Pipeline<T, kHeadDim, Pass::kForward>::start(attention_forward<T, kHeadDim>, p, device, stream);
  });
}

}  // namespace jaxsparse::attention
