// Runs every pass of attention on masks with empty, full and partial tiles, with and without splits, and
// compares each element with float64. Each runs on a corrupt mask first, which must stay inside its buffers.
#include "attention/cuda_kernels.h"
#include "support.cuh"

using namespace jaxsparse;
using namespace jaxsparse::attention;

namespace {

struct Shape {
  int batch, queries, keys, heads, kv_heads, mask_batch, mask_heads;
  int one_in;  // tiles that is not empty, beside the first row and column
};

// Calls fn(item, head, query, key) for an index into [batch, heads, queries, keys].
template <typename Fn>
DEVICE void unravel(const Attention& p, int64_t i, Fn fn) {
  fn(i / p.keys / p.queries / p.heads, i / p.keys / p.queries % p.heads, i / p.keys % p.queries, i % p.keys);
}

DEVICE int64_t query_at(const Attention& p, int item, int head, int query) {
  return ((int64_t{item} * p.queries + query) * p.heads + head) * p.head_dim;
}

DEVICE int64_t key_at(const Attention& p, int item, int head, int key) {
  return ((int64_t{item} * p.keys + key) * p.kv_heads + head / (p.heads / p.kv_heads)) * p.head_dim;
}

DEVICE bool allowed(const Attention& p, int item, int head, int query, int key) {
  const int mask = item % p.mask_batch * p.mask_heads + head % p.mask_heads;
  const int code = p.tiles[(mask * p.rows() + query / kTile) * p.columns() + key / kTile];
  if (code < 0) return code == kFull;
  return p.bits[int64_t{mask * p.capacity + code} * kTileWords + query % kTile * 4 + key % kTile / 32] >>
             key % 32 &
         1;
}

DEVICE double product(const Attention& p, const void* a, int64_t i, const void* b, int64_t j) {
  double sum = 0;
  for (int d = 0; d < p.head_dim; ++d) sum += read(a, p.dtype, i + d) * read(b, p.dtype, j + d);
  return sum;
}

// Some rows have nothing. Tiles at the edge that are partial use the last bits, which allow only the first
// key.
void fill_mask(const Attention& p, int one_in) {
  const int masks = p.mask_batch * p.mask_heads;
  for_each(masks * p.rows() * p.columns(), [=, seed = new_seed()] __device__(int64_t i) {
    const int row = i / p.columns() % p.rows(), column = i % p.columns(), r = scramble(seed + i) / 2;
    const int partial = column == p.columns() - 1 && p.keys % kTile ? p.capacity - 1 : r / 1024 % p.capacity;
    const bool empty = row == 2 || column == 2 || (row && column && r % one_in);
    const_cast<int32_t*>(p.tiles)[i] = empty ? kEmpty : r / 64 % 3 == 0 && row != 1 ? kFull : partial;
  });
  for_each(masks * p.capacity * kTileWords, [=, seed = new_seed()] __device__(int64_t i) {
    const uint32_t kept = i / 4 % 16 == 5                                ? 0
                          : i / kTileWords % p.capacity < p.capacity - 1 ? ~0u
                                                                         : i % 4 == 0;
    const_cast<uint32_t*>(p.bits)[i] = scramble(seed + i) & kept;
  });
}

// The weights and the gradients of the scores, [batch, heads, queries, keys]; and each query's statistics.
struct Reference {
  double *weights, *gradients;
  float *lse, *deltas;

  void fill(const Attention& p) const {
    const int64_t rows = int64_t{p.batch} * p.heads * p.queries;
    const Reference r = *this;
    for_each(rows * p.keys, [=] __device__(int64_t i) {
      unravel(p, i, [&](int item, int head, int query, int key) {
        const int64_t a = query_at(p, item, head, query), b = key_at(p, item, head, key);
        const bool live = allowed(p, item, head, query, key);
        r.weights[i] = live ? exp(p.scale * product(p, p.q, a, p.k, b)) : 0;
        r.gradients[i] = live ? product(p, p.cotangent, a, p.v, b) : 0;
      });
    });
    for_each(rows, [=] __device__(int64_t row) {
      double *const weights = r.weights + row * p.keys, *const gradients = r.gradients + row * p.keys;
      double sum = 0, delta = 0;
      for (int i = 0; i < p.keys; ++i) sum += weights[i];
      for (int i = 0; i < p.keys && sum; ++i) delta += (weights[i] /= sum) * gradients[i];
      for (int i = 0; i < p.keys; ++i) gradients[i] = p.scale * weights[i] * (gradients[i] - delta);
      const int64_t at = p.statistic(0, row / p.queries, row % p.queries);
      r.lse[at] = sum ? log2(sum) : INFINITY, r.deltas[at] = delta;
    });
  }

  // Allows a rounding of each weight or gradient, and one of their sum.
  unsigned wrong(const Attention& p) const {
    const int64_t each = int64_t{p.batch} * p.own_tokens() * p.own_heads() * p.head_dim;
    const Reference r = *this;
    return count_wrong(p.outputs() * each, 1, [=] __device__(int64_t index) -> bool {
      const int64_t i = index % each;
      const int output = index / each, d = i % p.head_dim, own = i / p.head_dim % p.own_heads();
      const int token = i / p.head_dim / p.own_heads() % p.own_tokens(),
                group = p.by_key() ? p.heads / p.kv_heads : 1;
      const int item = i / p.head_dim / p.own_heads() / p.own_tokens(),
                which = p.pass == Pass::kForward || output;
      double sum = 0, size = 0;
      for (int j = 0; j < group * p.other_tokens(); ++j) {
        const int head = own * group + j % group, query = p.by_key() ? j / group : token,
                  key = p.by_key() ? token : j;
        const double factor =
            (which ? r.weights
                   : r.gradients)[(int64_t{item * p.heads + head} * p.queries + query) * p.keys + key];
        if (factor == 0) continue;
        const int64_t at = p.by_key() ? query_at(p, item, head, query) : key_at(p, item, head, key);
        const double term = factor * read(p.other(which), p.dtype, at + d);
        sum += term, size += fabs(term);
      }
      if (p.pass == Pass::kForward && d == 0) {
        const int64_t at = p.statistic(item, own, token);
        if (p.lse[at] != r.lse[at] && !(fabs(p.lse[at] - r.lse[at]) < 1e-4)) return true;
      }
      const double rounding = p.dtype == DType::kBF16 ? 0x1p-8 : 0x1p-11;
      return !(fabs(read(p.results[output], p.dtype, i) - sum) <= rounding * (size + fabs(sum)) + 1e-4);
    });
  }
};

void check(const Shape& s, DType dtype, int head_dim, Splitting splitting, const Device& device,
           Tally& tally) {
  Attention p = {s.batch,      s.queries,    s.keys, s.heads, s.kv_heads, head_dim,
                 s.mask_batch, s.mask_heads, 5,      dtype,   0.15f};
  const int64_t queries = int64_t{s.batch} * s.queries * s.heads,
                keys = int64_t{s.batch} * s.keys * s.kv_heads;
  const int masks = s.mask_batch * s.mask_heads, tiles = masks * p.rows() * p.columns();
  const int64_t statistics = 4 * p.statistic(s.batch, 0, 0);
  std::vector<Buffer> held;
  const auto hold = [&](Buffer buffer) { return held.emplace_back(buffer).get(); };
  const auto dense = [&](int64_t tokens) { return hold(random_numbers(dtype, tokens * head_dim)); };
  const auto reserve = [&](auto*& array, int64_t bytes) {
    array = static_cast<decltype(+array)>(hold(allocate(bytes)));
  };
  p.q = dense(queries), p.cotangent = dense(queries), p.k = dense(keys), p.v = dense(keys);
  reserve(p.tiles, 4 * tiles), reserve(p.bits, 4 * masks * p.capacity * kTileWords),
      reserve(p.lse, statistics);
  fill_mask(p, s.one_in);
  Reference reference;
  reserve(reference.weights, 8 * queries * s.keys), reserve(reference.gradients, 8 * queries * s.keys);
  reserve(reference.lse, statistics), reserve(reference.deltas, statistics);
  MUST(cudaMemset(reference.deltas, 0, statistics));
  reference.fill(p);
  p.deltas = reference.deltas;

  std::vector<int32_t> codes(tiles, kEmpty);
  codes[tiles / 2] = INT32_MIN, codes[0] = p.capacity, codes[tiles - 1] = INT32_MAX;
  const Buffer corrupt = upload(codes);
  for (const Pass pass : {Pass::kForward, Pass::kQueries, Pass::kKeys}) {
    p.pass = pass;
    const int64_t bytes = 2 * (p.by_key() ? keys : queries) * head_dim;
    for (int i = 0; i < p.outputs(); ++i) reserve(p.results[i], bytes);
    const Buffer scratch = allocate(Scheduled(p, splitting, nullptr).scratch_bytes);
    Attention spoiled = p;
    spoiled.tiles = static_cast<const int32_t*>(corrupt.get());
    MUST(run({spoiled, splitting, scratch.get()}, device, nullptr));
    for (int i = 0; i < p.outputs(); ++i) MUST(cudaMemset(p.results[i], 0xFF, bytes));
    MUST(run({p, splitting, scratch.get()}, device, nullptr));
    tally.record(reference.wrong(p), format("pass %d, dtype %d, head_dim %d, splits of %d, Hopper %d",
                                            int(pass), int(dtype), head_dim, splitting.least, device.hopper));
  }
}

}  // namespace

int main(int argc, char** argv) {
  Tally tally(argc, argv);
  const Device device = crowded_device();
  Device portable = device;
  portable.hopper = false;
  const Shape shapes[] = {
      {1, 1, 1, 1, 1, 1, 1, 1},      {2, 128, 33, 2, 1, 2, 1, 1},    {1, 130, 520, 2, 1, 1, 2, 2},
      {1, 777, 256, 1, 1, 1, 1, 3},  {3, 500, 641, 4, 2, 3, 4, 2},   {2, 1024, 1024, 6, 2, 1, 1, 1},
      {1, 70, 17000, 2, 2, 1, 1, 1}, {1, 4500, 4400, 1, 1, 1, 1, 9},
  };
  for (const Shape& s : shapes) {
    if (kEmulated && int64_t{s.batch} * s.heads * s.queries * s.keys > 200000) continue;
    for (int i = 0; i < 16; ++i) {
      if (!tally.wants_next()) continue;
      check(s, i & 1 ? DType::kF16 : DType::kBF16, i & 2 ? 64 : 128,
            i & 4 ? Splitting{528, 1} : Splitting::over(device.multiprocessors), i & 8 ? portable : device,
            tally);
    }
    tally.report(format("%d x %d heads of %d by %d", s.batch, s.heads, s.queries, s.keys));
  }
  return tally.status();
}
