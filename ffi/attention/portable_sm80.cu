// Every pass of attention on mma.sync. A block takes one task, and copies part of a step ahead with cp.async.
#include "attention/fragments.cuh"
#include "common/copy.cuh"

namespace jaxsparse::attention {
namespace {

// Tokens of one head in shared memory, in panels of 64 features whose rows are swizzled.
template <typename T, int Rows, int HeadDim>
struct Tokens {
  static constexpr int kBytes = Rows * HeadDim * 2;

  uint32_t start;

  DEVICE uint32_t at(int row, int feature) const {
    return start + feature / 64 * Rows * 128 + ptx::swizzle(row * 128 + feature % 64 * 2);
  }

  // Loads tokens from `first` on, from an array that has `count` of them, and zeros after those.
  DEVICE void fill(const void* array, int item, int count, int heads, int head, int first) const {
    constexpr int kAcross = HeadDim / 8;
    const int feature = threadIdx.x % kAcross * 8;
#pragma unroll
    for (int i = 0; i < Rows * kAcross; i += kWorkers) {
      const int row = i / kAcross + threadIdx.x / kAcross;
      const int64_t token = int64_t{item} * count + min(first + row, count - 1);
      ptx::copy_async(at(row, feature),
                      static_cast<const T*>(array) + (token * heads + head) * HeadDim + feature,
                      first + row < count ? 16 : 0);
    }
  }

  // scores = own @ this.T
  DEVICE void score(float (&scores)[Rows / 2], Tokens<T, kTile, HeadDim> own) const {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (float& score : scores) score = 0;
#pragma unroll
    for (int feature = 0; feature < HeadDim; feature += 16) {
      uint32_t a[4], b[4];
      ptx::load_matrices(a, own.at(threadIdx.x / 32 * 16 + lane % 16, feature + lane / 16 * 8));
#pragma unroll
      for (int row = 0; row < Rows; row += 16) {
        ptx::load_matrices(b, at(row + lane % 8 + lane / 16 * 8, feature + lane / 8 % 2 * 8));
        multiply(scores + row / 2, a, b);
      }
    }
  }

  // sums += weights @ this
  DEVICE void add_to(float (&acc)[HeadDim / 2], const float (&weights)[Rows / 2]) const {
    const int lane = threadIdx.x % 32;
    uint32_t a[Rows / 16][4], b[4];
    to_operands<T>(a, weights);
#pragma unroll
    for (int row = 0; row < Rows; row += 16) {
#pragma unroll
      for (int feature = 0; feature < HeadDim; feature += 16) {
        ptx::load_matrices_transposed(b, at(row + lane % 16, feature + lane / 16 * 8));
        multiply(acc + feature / 2, a[row / 16], b);
      }
    }
  }

 private:
  DEVICE static void multiply(float* acc, const uint32_t (&a)[4], const uint32_t (&b)[4]) {
    ptx::mma<T>(*reinterpret_cast<float (*)[4]>(acc), a, b[0], b[1]);
    ptx::mma<T>(*reinterpret_cast<float (*)[4]>(acc + 4), a, b[2], b[3]);
  }
};

template <typename T, int HeadDim, Pass Kind>
struct Memory {
  static constexpr int kOwn = Kind == Pass::kForward ? 1 : 2, kStages = 2;
  static constexpr int kPart = kOwn * HeadDim > 128 ? 32 : 64, kParts = kTile / kPart;  // of a step
  using Own = Tokens<T, kTile, HeadDim>;
  using Other = Tokens<T, kPart, HeadDim>;
  static constexpr int kBytes = kOwn * Own::kBytes + kStages * 2 * Other::kBytes;

  const uint32_t start = ptx::shared_address(ptx::shared_memory());

  DEVICE Own own(int i) const { return {start + i * Own::kBytes}; }
  DEVICE Other other(int stage, int i) const { return {own(kOwn).start + (2 * stage + i) * Other::kBytes}; }

  // Calls use(stage, step, first) on each part of each step, which starts at token `first` of its tile.
  template <typename Use>
  DEVICE void walk(const Scheduled& p, const Task& task, Use use) const {
    if (task.count == 0) return;
#pragma unroll
    for (int i = 0; i < kOwn; ++i)
      own(i).fill(p.own(i), task.item, p.own_tokens(), p.own_heads(), task.head, task.line * kTile);
    const auto fill = [&](int stage, int part) {
      const Source from = p.source(task, task.steps[part / kParts]);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        other(stage, i).fill(p.other(i), task.item, p.other_tokens(), p.other_heads(), from.head,
                             from.token + part % kParts * kPart);
      }
    };
    pipelined<kStages>(task.count * kParts, fill, [&](int stage, int part) {
      use(stage, task.steps[part / kParts], part % kParts * kPart);
    });
  }
};

DEVICE const uint32_t* bits_of(const Attention& p, Step step) {
  return p.bits + int64_t{step.bits} * kTileWords;
}

template <typename T, int HeadDim>
DEVICE void forward(const Scheduled& p, const Task& task) {
  using Shared = Memory<T, HeadDim, Pass::kForward>;
  const Shared memory;
  float acc[HeadDim / 2] = {};
  Softmax softmax;
  memory.walk(p, task, [&](int stage, Step step, int first) {
    float scores[Shared::kPart / 2];
    memory.other(stage, 0).score(scores, memory.own(0));
    mask_keys(scores, p, step, bits_of(p, step), first);
    softmax.absorb(scores, step, p.scale_base_2());
    softmax.rescale(acc);
    memory.other(stage, 1).add_to(acc, scores);
  });
  softmax.finish<T>(p, task, acc);
}

template <typename T, int HeadDim, Pass Kind>
DEVICE void backward(const Scheduled& p, const Task& task) {
  constexpr bool kByKey = Kind == Pass::kKeys;
  using Shared = Memory<T, HeadDim, Kind>;
  const Shared memory;
  float acc[1 + kByKey][HeadDim / 2] = {};
  memory.walk(p, task, [&](int stage, Step step, int first) {
    const Source from = p.source(task, step);
    const int64_t queries = kByKey ? p.statistic(task.item, from.head, from.token + first)
                                   : p.statistic(task.item, task.head, task.line * kTile);
    const PerQuery<kByKey> lse(p.lse + queries), deltas(p.deltas + queries);
    float scores[Shared::kPart / 2], gradients[Shared::kPart / 2];
    memory.other(stage, 0).score(scores, memory.own(0));
    memory.other(stage, 1).score(gradients, memory.own(1));
    kByKey ? mask_queries(scores, step, bits_of(p, step), first)
           : mask_keys(scores, p, step, bits_of(p, step), first);
    to_weights(scores, p.scale_base_2(), lse);
    through_softmax(gradients, scores, deltas);
    memory.other(stage, 0).add_to(acc[0], gradients);
    if constexpr (kByKey) memory.other(stage, 1).add_to(acc[1], scores);
  });
  store_acc<T>(p, task, 0, acc[0], {p.scale, p.scale});
  if constexpr (kByKey) store_acc<T>(p, task, 1, acc[1], {1, 1});
}

template <typename T, int HeadDim, Pass Kind>
__global__ void __launch_bounds__(kWorkers) attention_portable(const Scheduled p) {
  if (blockIdx.x < p.first_task()) return;
  const Task task = p.tasks[blockIdx.x];
  if (task.count == Task::kNone) return;
  if constexpr (Kind == Pass::kForward) {
    forward<T, HeadDim>(p, task);
  } else {
    backward<T, HeadDim, Kind>(p, task);
  }
}

template <typename T, int HeadDim, Pass Kind>
cudaError_t start(const Scheduled& p, cudaStream_t stream) {
  return launch(attention_portable<T, HeadDim, Kind>,
                {stream, p.task_capacity(), kWorkers, Memory<T, HeadDim, Kind>::kBytes}, p);
}

}  // namespace

cudaError_t run_portable(const Scheduled& p, cudaStream_t stream) {
  return with_shape(p, [&](auto type, auto head_dim) {
    using T = decltype(type);
    constexpr int kHeadDim = decltype(head_dim)::value;
    return p.pass == Pass::kForward ? start<T, kHeadDim, Pass::kForward>(p, stream)
           : p.by_key()             ? start<T, kHeadDim, Pass::kKeys>(p, stream)
                                    : start<T, kHeadDim, Pass::kQueries>(p, stream);
  });
}

}  // namespace jaxsparse::attention
