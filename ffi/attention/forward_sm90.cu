// Attention's forward pass on Hopper. A step's softmax runs while the last step's weights meet their values.
#include "attention/pipeline_sm90.cuh"

namespace jaxsparse::attention {
namespace {

template <typename T, int Dim, bool Plain>
__global__ void __launch_bounds__(kHopperThreads, 1) attention_forward(const __grid_constant__ Mapped p) {
  Pipeline<T, Dim, Pass::kForward> pipe;
  constexpr int kRows = decltype(pipe)::kRows;
  pipe.run(p, [&](int count) {
    float acc[Dim / 2] = {}, scores[kRows / 2];
    uint32_t weights[kRows / 16][4];
    Softmax softmax;
    const auto finish_scores = [&](bool last) {
      ptx::pin(scores);
      if (last) pipe.hand_back(pipe.own);
      const bool lost = pipe.notes().step.bits == kLost;
      const auto scorer = pipe.scorer(p);
      if constexpr (!Plain) scorer.modify(scores);
      pipe.mask().apply(scores, pipe.column());
      pipe.hand_back(pipe.first), pipe.first.advance();
      softmax.absorb(scores, lost, Plain ? p.scoring.scale_base_2() : 1);
      if constexpr (!Plain) scorer.template for_dropped<kRows / 2>([&](int i) { scores[i] = 0; });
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
    softmax.finish<T>(p, Task(pipe.task()), acc, Plain ? 1 : p.scoring.kept_scale());
  });
}

}  // namespace

cudaError_t run_forward_sm90(const Scheduled& p, const Device& device, cudaStream_t stream) {
  return with_shape(p, [&](auto type, auto head_dim) {
    using T = decltype(type);
    constexpr int kDim = decltype(head_dim)::value;
    return Pipeline<T, kDim, Pass::kForward>::start(
        p.scoring.is_plain() ? attention_forward<T, kDim, true> : attention_forward<T, kDim, false>, p,
        device, stream);
  });
}

}  // namespace jaxsparse::attention
