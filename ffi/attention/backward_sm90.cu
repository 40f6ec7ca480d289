// Attention's backward passes on Hopper. Each works out the weights again: one for the gradient of the
// queries, and one, on transposed tiles, for those of the keys and values.
#include "attention/pipeline_sm90.cuh"

namespace jaxsparse::attention {
namespace {

template <typename T, int HeadDim, Pass Kind>
__global__ void __launch_bounds__(kHopperThreads, 1) attention_backward(const __grid_constant__ Mapped p) {
  constexpr bool kByKey = Kind == Pass::kKeys;
  constexpr int kPart = kByKey ? 64 : kTile;  // of a step's tokens, as many as registers allow
  Pipeline<T, HeadDim, Kind> pipe;
  pipe.run(p, [&](int count) {
    float acc[1 + kByKey][HeadDim / 2] = {};
    const int64_t rows =
        kByKey ? 0 : p.statistic(pipe.task().item, pipe.task().head, pipe.task().line * kTile);
    PerQuery<kByKey> lse(p.lse + rows), deltas(p.deltas + rows);
    if (count == 0) pipe.hand_back(pipe.own);
#pragma unroll 1
    for (int left = count; left > 0; --left) {
      pipe.first.wait_until_full(), pipe.second.wait_until_full();
      const Notes& notes = pipe.notes();
#pragma unroll
      for (int first = 0; first < kTile; first += kPart) {
        float scores[kPart / 2], gradients[kPart / 2];
        uint32_t operands[1 + kByKey][kPart / 16][4];
        pipe.score(scores, 0, first), pipe.score(gradients, 1, first);
        ptx::wgmma_wait<1>();
        ptx::pin(scores);
        if constexpr (kByKey) {
          lse = PerQuery<true>(notes.lse + first), deltas = PerQuery<true>(notes.deltas + first);
          mask_queries(scores, notes.step, notes.bits, first);
        } else {
          mask_keys(scores, p, notes.step, notes.bits, first);
        }
        to_weights(scores, p.scale_base_2(), lse);
        ptx::pin(scores);
        if constexpr (kByKey) to_operands<T>(operands[1], scores), pipe.add(acc[1], operands[1], 1, first);
        // It is full. The branch keeps the assembler from moving the next wait above the weights.
        if constexpr (!kByKey) pipe.first.wait_until_full();
        ptx::wgmma_wait<kByKey>();
        ptx::pin(gradients);
        if (left == 1 && first + kPart == kTile) pipe.hand_back(pipe.own);
        through_softmax(gradients, scores, deltas);
        to_operands<T>(operands[0], gradients), pipe.add(acc[0], operands[0], 0, first);
        ptx::wgmma_wait<0>();
        ptx::pin(acc[0]), ptx::pin(acc[kByKey]);
      }
      pipe.hand_back(pipe.first), pipe.first.advance();
      pipe.hand_back(pipe.second), pipe.second.advance();
    }
    const Task task = pipe.task();
    store_acc<T>(p, task, 0, acc[0], {p.scale, p.scale});
    if constexpr (kByKey) store_acc<T>(p, task, 1, acc[1], {1, 1});
  });
}

template <typename T, int HeadDim, Pass Kind>
cudaError_t start(const Scheduled& p, const Device& device, cudaStream_t stream) {
  return Pipeline<T, HeadDim, Kind>::start(attention_backward<T, HeadDim, Kind>, p, device, stream);
}

}  // namespace

cudaError_t run_backward_sm90(const Scheduled& p, const Device& device, cudaStream_t stream) {
  return with_shape(p, [&](auto type, auto head_dim) {
    using T = decltype(type);
    constexpr int kHeadDim = decltype(head_dim)::value;
    return p.by_key() ? start<T, kHeadDim, Pass::kKeys>(p, device, stream)
                      : start<T, kHeadDim, Pass::kQueries>(p, device, stream);
  });
}

}  // namespace jaxsparse::attention
