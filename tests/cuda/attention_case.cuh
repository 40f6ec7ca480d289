// The answer to an attention job in float64, from the plain definition of each of its operands.
#pragma once

#include "attention/cuda_kernels.h"
#include "support.cuh"

namespace jaxsparse::attention {

// A query and a key, by their index into [batch, heads, queries, keys].
struct Entry {
  const Attention& p;
  int item, head, query, key;

  DEVICE static Entry at(const Attention& p, int64_t i) {
    return {p, int(i / p.keys / p.queries / p.heads), int(i / p.keys / p.queries % p.heads),
            int(i / p.keys % p.queries), int(i % p.keys)};
  }

  DEVICE int64_t index() const { return (int64_t{item * p.heads + head} * p.queries + query) * p.keys + key; }
  DEVICE int64_t query_row() const { return (int64_t{item} * p.queries + query) * p.heads + head; }
  DEVICE int64_t key_row() const {
    return (int64_t{item} * p.keys + key) * p.kv_heads + head / (p.heads / p.kv_heads);
  }
  DEVICE int position() const { return query + (p.mask.offset.data ? p.mask.offset.at(item, head) : 0); }

  DEVICE double bias() const {
    const Scoring& s = p.scoring;
    const int64_t at = (s.bias.plane(item, head) * s.bias_queries + query % s.bias_queries) * s.bias_keys +
                       key % s.bias_keys;
    return read(s.bias.data, s.wide_bias ? DType::kF32 : p.dtype, at);
  }

  DEVICE bool allowed() const {
    const Mask& m = p.mask;
    if (m.key_lengths.data && key >= m.key_lengths.at(item, head)) return false;
    if (m.reach.data &&
        (key < position() - m.reach.at(item, head).left || key > position() + m.reach.at(item, head).right))
      return false;
    if (m.key_labels.data &&
        m.query_labels.data[m.query_labels.plane(item, head) * p.rows() + query / kTile].of[query % kTile] !=
            m.key_labels.data[m.key_labels.plane(item, head) * p.columns() + key / kTile].of[key % kTile])
      return false;
    if (p.scoring.bias.data && bias() == -INFINITY) return false;
    if (!m.tiles.data) return true;
    const int row = m.whole ? position() : query, rows = ceil_div(m.whole ? m.length : p.queries, kTile);
    const int64_t plane = m.tiles.plane(item, head);
    const int code = m.tiles.data[(plane * rows + row / kTile) * p.columns() + key / kTile];
    return code < 0 ? code == kFull
                    : m.bits[(plane * m.capacity + code) * kTileWords + row % kTile * 4 + key % kTile / 32] >>
                              key % 32 &
                          1;
  }

  // What dropout multiplies the weight by.
  DEVICE double kept() const {
    if (!p.scoring.seeds.data) return 1;
    const auto mixed = [](uint32_t x) {
      return x ^= x >> 16, x *= 0x85EBCA6Bu, x ^= x >> 13, x *= 0xC2B2AE35u, x ^ x >> 16;
    };
    const uint32_t draw =
        mixed(mixed(p.scoring.seeds.at(item, head) + mixed(position())) + key * 0x9E3779B9u);
    return draw < p.scoring.dropped ? 0 : 1 / (1 - p.scoring.dropped * 0x1p-32);
  }

  DEVICE double product(const void* by_query, const void* by_key, int features) const {
    double sum = 0;
    for (int d = 0; d < features; ++d)
      sum += read(by_query, p.dtype, query_row() * features + d) *
             read(by_key, p.dtype, key_row() * features + d);
    return sum;
  }
};

struct Reference {
  // The weights after dropout, and the gradients of the products and of the bias, each [batch, heads,
  // queries, keys].
  double *weights, *gradients, *of_bias;
  float *lse, *deltas;

  void fill(const Attention& p) const {
    const int64_t rows = int64_t{p.batch} * p.heads * p.queries;
    const Reference r = *this;
    for_each(rows * p.keys, [=] __device__(int64_t i) {
      const Entry at = Entry::at(p, i);
      const Scoring& s = p.scoring;
      r.weights[i] = r.gradients[i] = r.of_bias[i] = 0;
      if (!at.allowed()) return;
      double score = s.scale * at.product(p.q, p.k, p.head_dim);
      const double bent = s.cap ? tanh(score / s.cap) : 0;
      if (s.cap) score = s.cap * bent;
      if (s.slopes.data) score -= s.slopes.at(at.item, at.head) * fabs(double(at.position() - at.key));
      r.weights[i] = exp(score + (s.bias.data ? at.bias() : 0));
      r.gradients[i] = s.scale * (1 - bent * bent),
      r.of_bias[i] = at.kept() * at.product(p.cotangent, p.v, p.value_dim);
    });
    for_each(rows, [=] __device__(int64_t row) {
      const int64_t first = row * p.keys, last = first + p.keys;
      double sum = 0, delta = 0;
      for (int64_t i = first; i < last; ++i) sum += r.weights[i];
      for (int64_t i = first; i < last && sum; ++i) delta += (r.weights[i] /= sum) * r.of_bias[i];
      for (int64_t i = first; i < last; ++i) {
        r.gradients[i] *= r.of_bias[i] = r.weights[i] * (r.of_bias[i] - delta);
        r.weights[i] *= Entry::at(p, i).kept();
      }
      const int64_t at = p.statistic(0, row / p.queries, row % p.queries);
      r.lse[at] = sum ? log2(sum) : INFINITY, r.deltas[at] = delta;
    });
  }

  // The error that the GPU's tanh may leave in a score.
  HOST_DEVICE static double of_cap(const Attention& p) { return p.scoring.cap * 0x1p-11; }

  // Allows a rounding of each weight or gradient, and one of their sum.
  unsigned wrong(const Attention& p, int output) const {
    const int which = p.summed(output), features = p.dim(which);
    const Reference r = *this;
    return count_wrong(p.own_row(p.batch, 0, 0) * features, 1, [=] __device__(int64_t i) -> bool {
      const int own = i / features % p.own_heads(), token = i / features / p.own_heads() % p.own_tokens();
      const int item = i / features / p.own_heads() / p.own_tokens(),
                group = p.by_key() ? p.heads / p.kv_heads : 1;
      double sum = 0, size = 0;
      for (int j = 0; j < group * p.other_tokens(); ++j) {
        const Entry at = {p, item, own * group + j % group, p.by_key() ? j / group : token,
                          p.by_key() ? token : j};
        const double factor = (which ? r.weights : r.gradients)[at.index()];
        if (factor == 0) continue;
        const double term =
            factor * read(p.other(which), p.dtype,
                          (p.by_key() ? at.query_row() : at.key_row()) * features + i % features);
        sum += term, size += fabs(term);
      }
      if (p.pass == Pass::kForward && i % features == 0) {
        const int64_t at = p.statistic(item, own, token);
        if (p.lse[at] != r.lse[at] && !(fabs(p.lse[at] - r.lse[at]) < 1e-4 + of_cap(p))) return true;
      }
      const double rounding = (p.dtype == DType::kBF16 ? 0x1p-8 : 0x1p-11) + of_cap(p);
      return !(fabs(read(p.results[output], p.dtype, i) - sum) <= rounding * (size + fabs(sum)) + 1e-4);
    });
  }

  unsigned wrong_of_bias(const Attention& p) const {
    const Planes<char> bias = p.scoring.bias;
    const int64_t each = int64_t{p.queries} * p.keys;
    return count_wrong(bias.batch * bias.heads * each, 1, [=, exact = of_bias] __device__(int64_t i) -> bool {
      double sum = 0, size = 0;
      for (int matrix = 0; matrix < p.batch * p.heads; ++matrix) {
        const double term =
            bias.plane(matrix / p.heads, matrix % p.heads) == i / each ? exact[matrix * each + i % each] : 0;
        sum += term, size += fabs(term);
      }
      return !(fabs(static_cast<const float*>(p.results[0])[i] - sum) <=
               (1e-4 + 2 * of_cap(p)) * size + 1e-4);
    });
  }
};

}  // namespace jaxsparse::attention
