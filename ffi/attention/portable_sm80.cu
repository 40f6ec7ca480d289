// Every pass of attention on mma.sync. A block takes one task, and copies part of a step ahead with cp.async.
#include "attention/tokens_sm80.cuh"

namespace jaxsparse::attention {
namespace {

// Two arrays of the widest heads do not fit in shared memory, so two blocks then share a task, each with half
// of its warps.
template <typename T, int Dim, Pass Kind>
struct Memory {
  static constexpr int kOwn = count_owned(Kind), kStages = 2, kBlocks = kOwn * Dim > 256 ? 2 : 1;
  static constexpr int kPart = Dim > 128          ? 16
                               : kOwn * Dim > 128 ? 32
                                                  : 64,
                       kParts = kTile / kPart;  // of a step
  using Own = Tokens<T, kTile / kBlocks, Dim>;
  using Other = Tokens<T, kPart, Dim>;
  static constexpr int kBytes = kOwn * Own::kBytes + kStages * 2 * Other::kBytes;

  const uint32_t start = ptx::shared_address(ptx::shared_memory());

  DEVICE static bool works() { return threadIdx.x / (kWorkers / kBlocks) == blockIdx.x % kBlocks; }
  DEVICE Own own(int i) const { return {start + i * Own::kBytes}; }
  DEVICE Other other(int stage, int i) const { return {own(kOwn).start + (2 * stage + i) * Other::kBytes}; }

  DEVICE void fill_own(const Attention& p, int item, int head, int token) const {
#pragma unroll
    for (int i = 0; i < kOwn; ++i)
      own(i).template fill<kWorkers>({p.own(i), item, p.own_tokens(), head, p.own_heads(), p.dim(i)},
                                     token + blockIdx.x % kBlocks * kTile / kBlocks);
  }

  DEVICE void fill_other(const Attention& p, int stage, int item, int head, int token) const {
#pragma unroll
    for (int i = 0; i < 2; ++i)
      other(stage, i).template fill<kWorkers>(
          {p.other(i), item, p.other_tokens(), head, p.other_heads(), p.dim(i)}, token);
  }
};

// One part of a step, which starts at column `first` of the tile whose corner is at the tokens `own` and
// `other`.
template <typename T, bool ByKey>
struct Part {
  const Attention& p;
  Step step;
  int item, head, own, other, first;  // the head is that of the queries

  DEVICE Scorer<T, ByKey> scorer() const {
    return Scorer<T, ByKey>::of_tile(p, item, head, own, other + first);
  }

  DEVICE TileMask<ByKey> mask() const {
    TileMask<ByKey> mask = {step, p.mask.bits + int64_t{step.bits} * kTileWords};
    if (step.labelled) {
      const HeadMask whole(p, item, head);
      mask.own_labels = (ByKey ? whole.key_labels(own) : whole.query_labels(own)).of;
      mask.other_labels = (ByKey ? whole.query_labels(other) : whole.key_labels(other)).of;
    }
    return mask;
  }

  // Works out the weights, and the gradients of the scores.
  template <bool Plain, bool Bias, typename Shared, int Count>
  DEVICE void differentiate(float (&scores)[Count], float (&gradients)[Count], const Shared& memory,
                            int stage) const {
    const int64_t queries = p.statistic(item, head, ByKey ? other + first : own);
    const PerQuery<ByKey> lse(p.lse + queries), deltas(p.deltas + queries);
    float early[Count];  // loads that the products hide
#pragma unroll
    for (int i = 0; Plain && i < Count; ++i) early[i] = lse[i];
    memory.other(stage, 0).score(scores, memory.own(0));
    if constexpr (Shared::kOwn == 2) memory.other(stage, 1).score(gradients, memory.own(1));
    if constexpr (Plain) {
      mask().apply(scores, first);
      to_weights(scores, p.scoring.scale_base_2(), early), through_softmax(gradients, scores, deltas);
    } else {
      through_scores<Bias>(scores, gradients, scorer(), mask(), first, lse, deltas);
    }
  }
};

// `Plain` scores have no cap, ALiBi, bias or dropout.
template <typename T, int Dim, Pass Kind, bool Plain>
__global__ void __launch_bounds__(kWorkers) attention_portable(const __grid_constant__ Scheduled job) {
  using Shared = Memory<T, Dim, Kind>;
  constexpr bool kByKey = is_by_key(Kind);
  constexpr int kParts = Shared::kParts, kPart = Shared::kPart;
  Scheduled p = job;
  p.pass = Kind;  // as a constant, which settles the choice of arrays
  if (int(blockIdx.x / Shared::kBlocks) < p.first_task()) return;
  const Task task = p.tasks[blockIdx.x / Shared::kBlocks];
  if (task.count == Task::kNone) return;
  const Shared memory;
  float acc[count_outputs(Kind)][Dim / 2] = {};
  Softmax softmax;
  int position = task.first.position;  // of the next part to copy, which is loaded a turn before
  const auto fill = [&](int stage, unsigned part) {
    const Source from = p.source(task, {position});
    memory.fill_other(p, stage, task.item, from.head, from.token + part % kParts * kPart);
    position = task.steps[min(int((part + 1) / kParts), task.count - 1)].position;
  };
  if (task.count > 0) memory.fill_own(p, task.item, task.head, task.line * kTile);
  pipelined<Shared::kStages>(task.count * kParts, fill, [&](int stage, int index) {
    if (!Shared::works()) return;
    const Step step = task.steps[index / kParts];
    const Source from = p.source(task, step);
    const Part<T, kByKey> part = {p,
                                  step,
                                  task.item,
                                  kByKey ? from.head : task.head,
                                  task.line * kTile,
                                  from.token,
                                  index % kParts * kPart};
    float scores[kPart / 2], gradients[kPart / 2] = {};
    if constexpr (Kind == Pass::kForward) {
      memory.other(stage, 0).score(scores, memory.own(0));
      if constexpr (!Plain) part.scorer().modify(scores);
      part.mask().apply(scores, part.first);
      softmax.absorb(scores, step.bits == kLost, Plain ? p.scoring.scale_base_2() : 1),
          softmax.rescale(acc[0]);
      if constexpr (!Plain) part.scorer().template for_dropped<kPart / 2>([&](int i) { scores[i] = 0; });
    } else {
      part.template differentiate<Plain, false>(scores, gradients, memory, stage);
    }
    if constexpr (Shared::kOwn == 2) memory.other(stage, 0).add_to(acc[0], gradients);
    if constexpr (Shared::kOwn == count_outputs(Kind))
      memory.other(stage, 1).add_to(acc[count_outputs(Kind) - 1], scores);
  });
  if (!Shared::works()) return;
  if constexpr (Kind == Pass::kForward) {
    softmax.finish<T>(p, task, acc[0], p.scoring.kept_scale());
  } else {
    store_gradients<T, Kind>(p, task, acc);
  }
}

template <typename T, int Dim, Pass Kind>
cudaError_t start(const Scheduled& p, cudaStream_t stream) {
  using Shared = Memory<T, Dim, Kind>;
  return launch(
      p.scoring.is_plain() ? attention_portable<T, Dim, Kind, true> : attention_portable<T, Dim, Kind, false>,
      {stream, int64_t{p.task_capacity()} * Shared::kBlocks, kWorkers, Shared::kBytes}, p);
}

// A block has one part of a tile of one plane, and goes through the items and heads that share it.
template <typename T, int Dim>
__global__ void __launch_bounds__(kWorkers) attention_bias_gradient(const __grid_constant__ Attention p) {
  using Shared = Memory<T, Dim, Pass::kQueries>;
  constexpr int kPart = Shared::kPart;
  const Shared memory;
  const Planes<char>& bias = p.scoring.bias;
  const int across = ceil_div(p.keys, kPart), index = blockIdx.x / Shared::kBlocks;
  const int key = index % across * kPart, row = index / across % p.rows(), plane = index / across / p.rows();
  const int heads = p.heads / bias.heads, sharers = p.batch / bias.batch * heads;
  float acc[kPart / 2] = {};
  for (int i = 0; i < sharers; ++i) {
    const int item = plane / bias.heads + i / heads, head = plane % bias.heads + i % heads;
    const Step step = HeadMask(p, item, head).step(0, row, key / kTile);
    if (step.bits == kEmpty) continue;
    __syncthreads();
    memory.fill_own(p, item, head, row * kTile),
        memory.fill_other(p, 0, item, head / (p.heads / p.kv_heads), key);
    ptx::copy_commit(), ptx::copy_wait<0>();
    __syncthreads();
    if (!Shared::works()) continue;
    float scores[kPart / 2], gradients[kPart / 2];
    Part<T, false>{p, step, item, head, row * kTile, key / kTile * kTile, key % kTile}
        .template differentiate<false, true>(scores, gradients, memory, 0);
#pragma unroll
    for (int j = 0; j < kPart / 2; ++j) acc[j] += gradients[j];
  }
#pragma unroll
  for (int j = 0; j < kPart / 2; ++j) {
    const int query = row * kTile + own_row(j / 2 % 2), column = key + j / 4 * 8 + own_column() + j % 2;
    if (Shared::works() && query < p.queries && column < p.keys)
      static_cast<float*>(p.results[0])[(int64_t{plane} * p.queries + query) * p.keys + column] = acc[j];
  }
}

}  // namespace

cudaError_t run_portable(const Scheduled& p, cudaStream_t stream) {
  return with_shape(p, [&](auto type, auto dim) {
    using T = decltype(type);
    constexpr int kDim = decltype(dim)::value;
    if (p.pass == Pass::kForward) return start<T, kDim, Pass::kForward>(p, stream);
    return with_backward_pass<kDim>(
        p.pass, [&](auto pass) { return start<T, kDim, decltype(pass)::value>(p, stream); });
  });
}

cudaError_t bias_gradient(const Attention& job, cudaStream_t stream) {
  Attention p = job;
  p.pass = Pass::kQueries;
  return with_shape(p, [&](auto type, auto dim) {
    using Shared = Memory<decltype(type), decltype(dim)::value, Pass::kQueries>;
    const int64_t planes = int64_t{p.scoring.bias.batch} * p.scoring.bias.heads;
    return launch(attention_bias_gradient<decltype(type), decltype(dim)::value>,
                  {stream, planes * p.rows() * ceil_div(p.keys, Shared::kPart) * Shared::kBlocks, kWorkers,
                   Shared::kBytes},
                  p);
  });
}

}  // namespace jaxsparse::attention
