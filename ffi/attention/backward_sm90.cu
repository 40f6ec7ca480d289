// Attention's backward passes on Hopper. Each works out the weights again: one for the gradient of the
// queries, and one, on transposed tiles, for those of the keys and values.
#include "attention/pipeline_sm90.cuh"

namespace jaxsparse::attention {
namespace {

// Without a cap, a bias or dropout (`Plain`), the weights are worked out while the second product runs.
template <typename T, int Dim, Pass Kind, bool Plain, bool Alibi = false>
__global__ void __launch_bounds__(kHopperThreads, 1) attention_backward(const __grid_constant__ Mapped p) {
  Pipeline<T, Dim, Kind> pipe;
  constexpr int kOutputs = count_outputs(Kind), kRows = decltype(pipe)::kRows;
  constexpr bool kByKey = is_by_key(Kind), kOfScores = count_owned(Kind) == 2,
                 kOfValues = count_owned(Kind) == kOutputs;
  constexpr int kPart = kOutputs == 2 || !Plain || Alibi
                            ? least(kRows, 64)
                            : kRows;  // of a stage's tokens, as many as registers allow
  pipe.run(p, [&](int count) {
    float acc[kOutputs][Dim / 2] = {};
    const int64_t rows =
        kByKey ? 0 : p.statistic(pipe.task().item, pipe.task().head, pipe.task().line * kTile);
    PerQuery<kByKey> lse(p.lse + rows), deltas(p.deltas + rows);
    if (count == 0) pipe.hand_back(pipe.own);
#pragma unroll 1
    for (int left = count; left > 0; --left) {
      pipe.first.wait_until_full(), pipe.second.wait_until_full();
#pragma unroll(Plain ? 2 : 1)
      for (int row = 0; row < kRows; row += kPart) {
        const int first = pipe.column() + row;
        float scores[kPart / 2], gradients[kPart / 2] = {};
        uint32_t operands[kOutputs][kPart / 16][4];
        const auto add_weights = [&] {
          to_operands<T>(operands[kOutputs - 1], scores),
              pipe.add(acc[kOutputs - 1], operands[kOutputs - 1], 1, row);
        };
        pipe.score(scores, 0, row);
        if constexpr (kOfScores) pipe.score(gradients, 1, row);
        ptx::wgmma_wait<Plain && kOfScores>();
        ptx::pin(scores);
        if constexpr (kByKey)
          lse = PerQuery<true>(pipe.notes().lse + first),
          deltas = PerQuery<true>(pipe.notes().deltas + first);
        if constexpr (Plain) {
          if constexpr (Alibi)
            pipe.scorer(p).moved(row).add_distances(scores, __fdividef(1, p.scoring.scale));
          pipe.mask().apply(scores, first);
          to_weights(scores, p.scoring.scale_base_2(), lse);
          ptx::pin(scores);
          if constexpr (kOfValues) add_weights();
          // It is full. The branch keeps the assembler from moving the next wait above the weights.
          if constexpr (!kOfValues) pipe.first.wait_until_full();
          if constexpr (kOfScores) ptx::wgmma_wait<kOfValues>();
        }
        if constexpr (kOfScores) ptx::pin(gradients);
        if (left == 1 && row + kPart == kRows) pipe.hand_back(pipe.own);
        if constexpr (Plain) {
          through_softmax(gradients, scores, deltas);
        } else {
          through_scores(scores, gradients, pipe.scorer(p).moved(row), pipe.mask(), first, lse, deltas);
          if constexpr (kOfValues) add_weights();
        }
        if constexpr (kOfScores)
          to_operands<T>(operands[0], gradients), pipe.add(acc[0], operands[0], 0, row);
        ptx::wgmma_wait<0>();
        ptx::pin(acc[0]), ptx::pin(acc[kOutputs - 1]);
      }
      pipe.hand_back(pipe.first), pipe.first.advance();
      pipe.hand_back(pipe.second), pipe.second.advance();
    }
    store_gradients<T, Kind>(p, Task(pipe.task()), acc);
  });
}

}  // namespace

cudaError_t run_backward_sm90(const Scheduled& p, const Device& device, cudaStream_t stream) {
  return with_shape(p, [&](auto type, auto dim) {
    using T = decltype(type);
    constexpr int kDim = decltype(dim)::value;
    return with_backward_pass<kDim>(p.pass, [&](auto pass) {
      constexpr Pass kPass = decltype(pass)::value;
      const Scoring& s = p.scoring;
      const auto kernel = s.is_plain() ? attention_backward<T, kDim, kPass, true>
                          : s.cap != 0 || s.bias.data || s.seeds.data
                              ? attention_backward<T, kDim, kPass, false>
                              : attention_backward<T, kDim, kPass, true, true>;
      return Pipeline<T, kDim, kPass>::start(kernel, p, device, stream);
    });
  });
}

}  // namespace jaxsparse::attention
