// Attention for a few queries, which memory limits. decoding.h says how the work is divided. A second kernel
// combines the splits in a fixed order.
#include <climits>

#include "attention/repair.cuh"
#include "attention/tokens_sm80.cuh"
#include "common/early_launch.cuh"

namespace jaxsparse::attention {
namespace {

constexpr int kWarps = Decoding::kWarps, kThreads = 32 * kWarps, kStages = 2,
              kStageBytes = 4 * Decoding::kPartEntries;
constexpr int kLive = kStages * kStageBytes;
// The stages and the marks of the parts, and later each warp's sums, whose rows are 8 longer than a head.
constexpr int kSharedBytes =
    std::max(kLive + Decoding::kMostParts / 8, 4 * 16 * kWarps * (kMostHeadDim + 8 + 1));
using Four = Vector<float, 4>;

// Goes through the set bits of an array, from the one with this number on.
class Cursor {
 public:
  DEVICE Cursor(const uint32_t* words, int skipped) : words_(words), left_(words[0]) {
    while (skipped > __popc(left_)) skipped -= __popc(left_), left_ = words_[++index_];
    for (; skipped > 0; --skipped) left_ &= left_ - 1;
  }

  DEVICE int next() {
    while (!left_) left_ = words_[++index_];
    const int bit = __ffs(left_) - 1;
    left_ &= left_ - 1;
    return 32 * index_ + bit;
  }

 private:
  const uint32_t* words_;
  uint32_t left_;
  int index_ = 0;
};

// Whether any query may see a key of the part that starts at this one.
template <int Part>
DEVICE bool is_seen(const HeadMask& mask, int key) {
  const Attention& p = mask.p;
  if (key >= mask.keys || key + Part <= mask.low || key >= p.queries + mask.high ||
      !mask.labels_overlap(0, key))
    return false;
  uint32_t any = !p.mask.tiles.data;
  for (int query = 0; query < p.queries && !any; ++query) {
    const int code = mask.code(query, key);
#pragma unroll
    for (int word = 0; word < Part; word += 32)
      any |= code == kEmpty ? 0 : mask.allowed(query, key + word, code);
  }
  return any;
}

// The whole block calls this. It marks the parts that a key head needs, and counts them.
template <int Part>
DEVICE int mark_parts(const Decoding& p, int item, int kv_head, const HeadMask& any_head, uint32_t* words) {
  const int count = ceil_div(p.parts, 32);
  for (int part = threadIdx.x; part < 32 * count; part += kThreads) {
    bool seen = is_seen<Part>(any_head, Part * part);
    for (int member = 0; member < p.group && p.mask_heads > 1 && !seen; ++member)
      seen = is_seen<Part>(HeadMask(p, item, kv_head * p.group + member), Part * part);
    const uint32_t word = __ballot_sync(~0u, seen);
    if (part % 32 == 0) words[part / 32] = word;
  }
  __syncthreads();
  int total = 0;
  for (int i = threadIdx.x % 32; i < count; i += 32) total += __popc(words[i]);
  return __reduce_add_sync(~0u, total);
}

// Masks the scores of 16 keys. Returns what clears the values of those that no row of the warp sees.
DEVICE Vector<uint32_t, 2> apply_mask(float (&scores)[8], const HeadMask (&masks)[2], const int (&queries)[2],
                                      int key) {
  uint32_t seen = 0;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const HeadMask& mask = masks[half];
    const int query = queries[half], code = query < mask.p.queries ? mask.code(query, key) : kEmpty;
    const uint32_t allowed = mask.allowed(query, key, code) >> own_column();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int ahead = i / 2 * 8 + i % 2;
      float& score = scores[i / 2 * 4 + 2 * half + i % 2];
      if (!(allowed >> ahead & 1) || !mask.labels_agree(query, key + own_column() + ahead)) score = -INFINITY;
      if (code == kLost) score = NAN;
      seen |= (score != -INFINITY) << i;
    }
  }
#pragma unroll
  for (int distance = 4; distance < 32; distance *= 2) seen |= __shfl_xor_sync(~0u, seen, distance);
  const auto halves = [](uint32_t two) { return (two & 1) * 0xFFFFu + (two & 2) * 0x7FFF8000u; };
  return {{halves(seen), halves(seen >> 2)}};
}

// The keys that the reach and the length leave to all of a warp's rows, if nothing but a table can hide them.
struct OpenKeys {
  int first = 0, end = INT_MAX;

  DEVICE OpenKeys(const HeadMask (&masks)[2], const int (&queries)[2]) {
    const Attention& p = masks[0].p;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const HeadMask& mask = masks[half];
      if (queries[half] >= p.queries) continue;
      first = max(first, queries[half] + mask.low);
      end = min(end, mask.lost ? 0 : min(queries[half] + mask.high + 1, mask.keys));
    }
    first = __reduce_max_sync(~0u, first);
    end = p.mask.key_labels.data || p.scoring.bias.data ? 0 : __reduce_min_sync(~0u, end);
  }

  // Whether every row sees all 16 keys from this one on.
  DEVICE bool cover(const HeadMask (&masks)[2], const int (&queries)[2], int key) const {
    const Attention& p = masks[0].p;
    if (key < first || key + 16 > end) return false;
    const auto is_cut = [&](int half) {
      return queries[half] < p.queries && masks[half].code(queries[half], key) != kFull;
    };
    return !p.mask.tiles.data || !__ballot_sync(~0u, is_cut(0) || is_cut(1));
  }
};

// The whole block calls this. It joins the sums of the warps that share rows, and leaves them for the second
// kernel.
template <int Dim>
DEVICE void store_split(const Decoding& p, const Softmax& softmax, const float (&acc)[Dim / 2], int item,
                        int kv_head, int top, int split) {
  constexpr int kPitch = Dim + 8;
  float *const sums = reinterpret_cast<float*>(ptx::shared_memory()), *const lse =
                                                                          sums + 16 * kWarps * kPitch;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    float factor;
    const float row_lse = softmax.lse(half, &factor);
    if (own_column() == 0) lse[own_row(half)] = row_lse;
#pragma unroll
    for (int j = 0; j < Dim / 8; ++j) {
      *reinterpret_cast<Vector<float, 2>*>(sums + own_row(half) * kPitch + 8 * j + own_column()) = {
          {factor * acc[4 * j + 2 * half], factor * acc[4 * j + 2 * half + 1]}};
    }
  }
  __syncthreads();
  const int height = 16 * p.row_warps, sharers = kWarps / p.row_warps;
  for (int i = threadIdx.x; i < min(height, p.group * p.queries - top) * Dim / 4; i += kThreads) {
    const int row = i / (Dim / 4), column = i % (Dim / 4) * 4;
    const float row_lse = combined_lse(lse + row, sharers, height);
    Four total = {};
    for (int own = row; own < 16 * kWarps; own += height) {
      const float weight = row_lse == -INFINITY ? 0 : exp2f(lse[own] - row_lse);
#pragma unroll
      for (int j = 0; j < 4; ++j) total.at[j] += weight * sums[own * kPitch + column + j];
    }
    const int64_t slot =
        p.own_row(item, (top + row) / p.group, kv_head * p.group + (top + row) % p.group) * p.splits + split;
    *reinterpret_cast<Four*>(p.acc + slot * Dim + column) = total;
    if (column == 0) p.split_lse[slot] = row_lse;
  }
}

template <typename T, int Dim>
__global__ void __launch_bounds__(kThreads, 1) attention_decode(const __grid_constant__ Decoding p) {
  constexpr int kPart = Decoding::kPartEntries / Dim;
  const int warp = threadIdx.x / 32, top = blockIdx.x % p.row_blocks * 16 * p.row_warps,
            matrix = blockIdx.x / p.row_blocks;
  const int kv_head = matrix % p.kv_heads, split = matrix / p.kv_heads % p.splits,
            item = matrix / p.kv_heads / p.splits;
  wait_for_prior_kernel(true);
  int heads[2], queries[2];
  uint32_t q[Dim / 16][4];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = top + own_row(half) % (16 * p.row_warps);
    heads[half] = kv_head * p.group + row % p.group, queries[half] = row / p.group;
    const T* const from =
        static_cast<const T*>(p.q) + p.own_row(item, queries[half], heads[half]) * p.head_dim + own_column();
#pragma unroll
    for (int j = 0; j < Dim / 8; ++j)
      q[j / 2][j % 2 * 2 + half] = queries[half] < p.queries && 8 * j < p.head_dim
                                       ? *reinterpret_cast<const uint32_t*>(from + 8 * j)
                                       : 0;
  }
  const HeadMask masks[2] = {{p, item, heads[0]}, {p, item, heads[1]}};
  const OpenKeys open(masks, queries);
  uint32_t* const live = reinterpret_cast<uint32_t*>(ptx::shared_memory() + kLive);
  const int total = mark_parts<kPart>(p, item, kv_head, masks[0], live), first = total * split / p.splits;
  Cursor filled(live, first), used = filled;
  const auto tokens = [start = ptx::shared_address(ptx::shared_memory())](int stage,
                                                                          int i) -> Tokens<T, kPart, Dim> {
    return {start + stage * kStageBytes + i * kStageBytes / 2};
  };
  const auto fill = [&](int stage, int) {
    const int key = filled.next() * kPart;
#pragma unroll
    for (int i = 0; i < 2; ++i)
      tokens(stage, i).template fill<kThreads>({i ? p.v : p.k, item, p.keys, kv_head, p.kv_heads, p.dim(i)},
                                               key);
  };
  float acc[Dim / 2] = {};
  Softmax softmax;
  pipelined<kStages>(total * (split + 1) / p.splits - first, fill, [&](int stage, int) {
    const int key = used.next() * kPart;
    for (int row = warp / p.row_warps * 16; row < min(kPart, p.keys - key);
         row += kWarps / p.row_warps * 16) {
      float scores[8];
      tokens(stage, 0).score(scores, row, [&](uint32_t (&a)[4], int feature) {
#pragma unroll
        for (int i = 0; i < 4; ++i) a[i] = q[feature / 16][i];
      });
      Scorer<T, false>{p, item, {heads[0], heads[1]}, {queries[0], queries[1]}, key + row + own_column()}
          .modify(scores);
      Vector<uint32_t, 2> kept = {{~0u, ~0u}};
      if (!open.cover(masks, queries, key + row)) kept = apply_mask(scores, masks, queries, key + row);
      softmax.absorb(scores, false, 1), softmax.rescale(acc);
      tokens(stage, 1).add_to(acc, scores, row, kept);
    }
  });
  store_split<Dim>(p, softmax, acc, item, kv_head, top, split);
}

constexpr int kCombiners = 256;

// A block has one query of one head. Its threads divide the features and the splits.
template <typename T>
__global__ void __launch_bounds__(kCombiners) attention_combine_decoded(const __grid_constant__ Decoding p) {
  Four* const sums = reinterpret_cast<Four*>(ptx::shared_memory());
  const int head = blockIdx.x % p.heads, query = blockIdx.x / p.heads % p.queries,
            item = blockIdx.x / p.heads / p.queries;
  const int across = p.padded_dim() / 4, column = threadIdx.x % across, lane = threadIdx.x % 32;
  const float* const lse = p.split_lse + int64_t{blockIdx.x} * p.splits;
  const Four* const parts =
      reinterpret_cast<const Four*>(p.acc) + int64_t{blockIdx.x} * p.splits * across + column;
  const bool lost = HeadMask(p, item, head).lost;
  wait_for_prior_kernel(false);
  float top = -INFINITY, sum = 0;
  for (int split = lane; split < p.splits; split += 32) top = fmaxf(top, lse[split]);
  for (int distance = 1; distance < 32; distance *= 2) top = fmaxf(top, __shfl_xor_sync(~0u, top, distance));
  if (top == -INFINITY) top = 0;
  for (int split = lane; split < p.splits; split += 32) sum += exp2f(lse[split] - top);
  for (int distance = 1; distance < 32; distance *= 2) sum += __shfl_xor_sync(~0u, sum, distance);
  const float row_lse = lost ? NAN : sum == 0 ? INFINITY : top + log2f(sum);
  Four total = {};
#pragma unroll 8
  for (int split = threadIdx.x / across; split < p.splits; split += kCombiners / across) {
    const float weight = exp2f(lse[split] - row_lse);
    const Four part = parts[split * across];
#pragma unroll
    for (int j = 0; j < 4; ++j) total.at[j] += weight * part.at[j];
  }
  sums[threadIdx.x] = total;
  __syncthreads();
  bool spoiled = false;
  if (4 * int(threadIdx.x) < p.value_dim) {
    for (int other = threadIdx.x + across; other < kCombiners; other += across) {
#pragma unroll
      for (int j = 0; j < 4; ++j) total.at[j] += sums[other].at[j];
    }
    *reinterpret_cast<Vector<uint32_t, 2>*>(static_cast<T*>(p.results[0]) +
                                            int64_t{blockIdx.x} * p.value_dim + 4 * column) = {
        {round_pair<T>(total.at[0], total.at[1]), round_pair<T>(total.at[2], total.at[3])}};
    spoiled = 0 * (total.at[0] + total.at[1] + total.at[2] + total.at[3]) != 0;
  }
  // The first query's block also fills the rest of the tile, which the backward passes read.
  if (int(threadIdx.x) == query || (query == 0 && int(threadIdx.x) >= p.queries && threadIdx.x < kTile))
    p.lse[p.statistic(item, head, threadIdx.x)] = int(threadIdx.x) == query ? row_lse : INFINITY;
  if (__syncthreads_count(spoiled) && threadIdx.x < 32) repair_row<T>(p, 0, item, query, head);
}

}  // namespace

cudaError_t decode(const Decoding& p, const Device& device, cudaStream_t stream) {
  return with_shape(p, [&](auto type, auto dim) {
    using T = decltype(type);
    JAXSPARSE_TRY(launch(attention_decode<T, decltype(dim)::value>,
                         early(device, {stream, p.blocks(), kThreads, kSharedBytes}), p));
    return launch(attention_combine_decoded<T>,
                  early(device, {stream, p.own_row(p.batch, 0, 0), kCombiners, kCombiners * sizeof(Four)}),
                  p);
  });
}

}  // namespace jaxsparse::attention
