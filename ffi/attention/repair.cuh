// Tensor cores multiply masked tokens by zero, and zero times NaN is NaN. So a row of results that is not
// finite is worked out again from just the tokens that it may see. It stays as it was if one of those is at
// fault.
#pragma once

#include "attention/scores.cuh"

namespace jaxsparse::attention {

// A warp holds a token, with 8 features in each lane.
template <typename T>
struct Token {
  float at[8];

  DEVICE Token(const void* array, int64_t row, int features) {
    const int first = threadIdx.x % 32 * 8;
    const auto stored =
        load<8, true>(static_cast<const uint16_t*>(array) + row * features + first, features - first);
#pragma unroll
    for (int i = 0; i < 8; ++i) at[i] = bit_cast<T>(stored.at[i]);
  }

  DEVICE float dot(const Token& other) const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) sum = fmaf(at[i], other.at[i], sum);
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) sum += __shfl_xor_sync(~0u, sum, distance);
    return sum;
  }

  DEVICE bool is_finite() const {
    float zero = 0;
#pragma unroll
    for (const float x : at) zero = fmaf(x, 0, zero);
    return !__ballot_sync(~0u, zero != 0);
  }
};

// Returns what the other token is multiplied by in a result of this pass.
template <typename T>
DEVICE float factor_of(const Attention& p, int output, int item, int head, int query, int key) {
  const int64_t of_query = (int64_t{item} * p.queries + query) * p.heads + head;
  const int64_t of_key = (int64_t{item} * p.keys + key) * p.kv_heads + head / (p.heads / p.kv_heads);
  const Scorer<T, false> scorer = {p, item, {head, head}, {query, query}, key};
  float score[] = {Token<T>(p.q, of_query, p.head_dim).dot({p.k, of_key, p.head_dim})}, slope[1];
  scorer.modify(score, slope);
  if (score[0] == -INFINITY) return 0;
  const int64_t statistic = p.statistic(item, head, query);
  const float weight = exp2f(score[0] - p.lse[statistic]);
  float kept = p.scoring.kept_scale();
  scorer.template for_dropped<1>([&](int) { kept = 0; });
  if (p.summed(output)) return weight * kept;
  const float gradient = Token<T>(p.cotangent, of_query, p.value_dim).dot({p.v, of_key, p.value_dim});
  return p.scoring.scale * slope[0] * weight * (kept * gradient - p.deltas[statistic]);
}

// A whole warp calls this for one token and head of a result.
template <typename T>
DEVICE void repair_row(const Attention& p, int output, int item, int own, int own_head) {
  const int lane = threadIdx.x % 32, which = p.summed(output), features = p.dim(which),
            group = p.heads / p.kv_heads;
  T* const result = static_cast<T*>(output ? p.results[1] : p.results[0]);
  const int64_t row = p.own_row(item, own, own_head);
  Token<T> sums(result, row, features);
  if (sums.is_finite()) return;
#pragma unroll
  for (float& sum : sums.at) sum = 0;
  for (int member = 0; member < (p.by_key() ? group : 1); ++member) {
    const int head = p.by_key() ? own_head * group + member : own_head;
    const HeadMask mask(p, item, head);
    for (int first = 0; first < p.other_tokens(); first += 32) {
      const int mine = min(first + lane, p.other_tokens() - 1), query = p.by_key() ? mine : own,
                key = p.by_key() ? own : mine;
      const int code = mask.code(query, key);
      if (__ballot_sync(~0u, code == kLost)) return;
      const bool sees =
          mine == first + lane && (mask.allowed(query, key, code) & 1) && mask.labels_agree(query, key);
      for (uint32_t left = __ballot_sync(~0u, sees); left; left &= left - 1) {
        const int other = first + __ffs(left) - 1;
        const float factor =
            factor_of<T>(p, output, item, head, p.by_key() ? other : own, p.by_key() ? own : other);
        if (factor == 0) continue;
        const Token<T> token(
            p.other(which),
            (int64_t{item} * p.other_tokens() + other) * p.other_heads() + (p.by_key() ? head : head / group),
            features);
#pragma unroll
        for (int i = 0; i < 8; ++i) sums.at[i] = fmaf(factor, token.at[i], sums.at[i]);
        if (!sums.is_finite()) return;
      }
    }
  }
  Vector<uint32_t, 4> rounded;
#pragma unroll
  for (int i = 0; i < 4; ++i) rounded.at[i] = round_pair<T>(sums.at[2 * i], sums.at[2 * i + 1]);
  store<true>(reinterpret_cast<uint32_t*>(result + row * features + 8 * lane), rounded, features - 8 * lane);
}

}  // namespace jaxsparse::attention
