// Runs every pass of attention, and decoding, on drawn operands with and without splits, and compares each
// element with float64. Tokens that nothing may see hold NaN. Each pass runs on a corrupt mask first, which
// must stay inside its buffers.
#include "attention_case.cuh"

using namespace jaxsparse;
using namespace jaxsparse::attention;

namespace {

struct Shape {
  int batch, queries, keys, heads, kv_heads;
  int one_in;  // tiles that is not empty, beside the first row and column
};

// Some rows have nothing. Tiles at the edge that are partial use the last bits, which allow only the first
// key.
void fill_table(const Attention& p, int rows, int one_in) {
  const Mask& m = p.mask;
  for_each(m.tiles.batch * m.tiles.heads * rows * p.columns(), [=, seed = new_seed()] __device__(int64_t i) {
    const int row = i / p.columns() % rows, column = i % p.columns(), r = scramble(seed + i) / 2,
              capacity = p.mask.capacity;
    const int partial = column == p.columns() - 1 && p.keys % kTile ? capacity - 1 : r / 1024 % capacity;
    const bool empty = row == 2 || column == 2 || (row && column && r % one_in);
    const_cast<int32_t*>(p.mask.tiles.data)[i] = empty                         ? kEmpty
                                                 : r / 64 % 3 == 0 && row != 1 ? kFull
                                                                               : partial;
  });
  for_each(m.tiles.batch * m.tiles.heads * m.capacity * kTileWords,
           [=, seed = new_seed()] __device__(int64_t i) {
             const bool last = i / kTileWords % p.mask.capacity == p.mask.capacity - 1;
             const_cast<uint32_t*>(p.mask.bits)[i] = scramble(seed + i) & (i / 4 % 16 == 5 ? 0
                                                                           : !last         ? ~0u
                                                                                           : i % 4 == 0);
           });
}

void fill_bias(const Attention& p, int64_t count) {
  for_each(count, [=] __device__(int64_t i) {
    if (scramble(i) % 11 == 0)
      write(const_cast<char*>(p.scoring.bias.data), p.scoring.wide_bias ? DType::kF32 : p.dtype, i,
            -INFINITY);
  });
}

void spoil_unseen_keys(const Attention& p) {
  for_each(int64_t{p.batch} * p.keys * p.kv_heads, [=] __device__(int64_t row) {
    const int group = p.heads / p.kv_heads;
    for (int i = 0; i < group * p.queries; ++i) {
      if (Entry{p, int(row / p.kv_heads / p.keys), int(row % p.kv_heads) * group + i % group, i / group,
                int(row / p.kv_heads % p.keys)}
              .allowed())
        return;
    }
    write(const_cast<void*>(p.k), p.dtype, row * p.head_dim + row % p.head_dim, NAN);
    write(const_cast<void*>(p.v), p.dtype, row * p.value_dim + row % p.value_dim, row % 2 ? NAN : INFINITY);
  });
}

// A job whose operands are drawn from a seed.
class Drawn {
 public:
  Attention p;
  Reference reference;
  int64_t tiles = 0;

  Drawn(const Shape& s, int head_dim, int value_dim, bool decodes, uint64_t seed) : seed_(seed) {
    p = {s.batch,    s.queries, s.keys,    s.heads,
         s.kv_heads, head_dim,  value_dim, below(2) ? DType::kBF16 : DType::kF16};
    const int64_t queries = int64_t{s.batch} * s.queries * s.heads,
                  keys = int64_t{s.batch} * s.keys * s.kv_heads;
    p.q = hold(random_numbers(p.dtype, queries * head_dim)),
    p.cotangent = hold(random_numbers(p.dtype, queries * value_dim));
    p.k = hold(random_numbers(p.dtype, keys * head_dim)),
    p.v = hold(random_numbers(p.dtype, keys * value_dim));
    draw_mask(s.one_in, decodes), draw_scoring(decodes);
    if (below(2)) spoil_unseen_keys(p);
    const int64_t statistics = p.statistic(s.batch, 0, 0);
    reserve(p.lse, statistics), reserve(reference.lse, statistics), reserve(reference.deltas, statistics);
    for (double** array : {&reference.weights, &reference.gradients, &reference.of_bias})
      reserve(*array, queries * s.keys);
    MUST(cudaMemset(reference.deltas, 0, 4 * statistics));
    reference.fill(p);
    p.deltas = reference.deltas;
  }

  int below(int count) { return scramble(seed_++) % count; }

  void* spoiled(int64_t bytes) {
    void* const data = hold(allocate(bytes));
    MUST(cudaMemset(data, 0xFF, bytes));
    return data;
  }

  std::string describe() const {
    const Mask& m = p.mask;
    const Scoring& s = p.scoring;
    return format(
        "dtype %d, features %d and %d, table %d reach %d labels %d offset %d lengths %d, cap %g slopes %d "
        "bias %d dropout %d",
        int(p.dtype), p.head_dim, p.value_dim, !!m.tiles.data, !!m.reach.data, !!m.key_labels.data,
        !!m.offset.data, !!m.key_lengths.data, s.cap, !!s.slopes.data, !!s.bias.data, !!s.seeds.data);
  }

 private:
  void* hold(Buffer buffer) { return held_.emplace_back(buffer).get(); }

  template <typename E>
  void reserve(E*& array, int64_t count) {
    array = static_cast<E*>(hold(allocate(count * sizeof(E))));
  }

  // Draws which axes an operand shares. make(index) gives each of its words, if each plane has so many.
  template <typename E, typename Make>
  void draw(Planes<E>& planes, int64_t words, bool by_head, Make make) {
    planes.batch = below(2) ? p.batch : 1, planes.heads = by_head && below(2) ? p.heads : 1;
    std::vector<int32_t> numbers(planes.batch * planes.heads * words);
    for (size_t i = 0; i < numbers.size(); ++i) numbers[i] = make(i);
    planes.data = static_cast<const E*>(hold(upload(numbers)));
  }

  void draw_mask(int one_in, bool decodes) {
    Mask& m = p.mask;
    const int spare = below(2) ? std::max(0, p.keys - p.queries) + 3 : 0, run = below(2) ? 200 : 7;
    m.length = p.queries + spare, m.whole = decodes, m.capacity = 5;
    if (spare) draw(m.offset, 1, false, [&](int) { return below(spare + 1); });
    if (below(3) == 0) draw(m.key_lengths, 1, false, [&](int) { return below(p.keys + 1); });
    if (below(2)) draw(m.reach, 2, true, [&](int) { return below(3) ? below(400) : below(2) << 30; });
    // Three labels take turns, in runs.
    const auto label = [&](int tiles, int i) {
      const int first = i / (kTile + 4) % tiles * kTile / run,
                last = (i / (kTile + 4) % tiles * kTile + kTile - 1) / run, place = i % (kTile + 4);
      if (place < kTile) return (i / (kTile + 4) % tiles * kTile + place) / run % 3;
      return first == last ? first % 3 : place == kTile ? 0 : 2;
    };
    if (below(3) == 0) {
      draw(m.query_labels, p.rows() * (kTile + 4), true, [&](int i) { return label(p.rows(), i); });
      draw(m.key_labels, p.columns() * (kTile + 4), true, [&](int i) { return label(p.columns(), i); });
    }
    if (below(3) == 0) return;
    const int rows = ceil_div(decodes ? m.length : p.queries, kTile);
    draw(m.tiles, rows * p.columns(), true, [](int) { return 0; });
    tiles = m.tiles.batch * m.tiles.heads * rows * p.columns();
    m.bits = static_cast<uint32_t*>(spoiled(4 * m.tiles.batch * m.tiles.heads * m.capacity * kTileWords));
    fill_table(p, rows, one_in);
  }

  void draw_scoring(bool decodes) {
    Scoring& s = p.scoring;
    s.scale = 1.5 / std::sqrt(p.head_dim);
    if (below(2)) return;
    if (below(2)) s.cap = 2;
    if (below(2))
      draw(s.slopes, 1, true, [&](int) { return bit_cast<int32_t>(below(16) / float(p.keys + p.queries)); });
    if (below(2) && !decodes)
      s.dropped = 1u << 30, draw(s.seeds, 1, true, [&](int) { return scramble(seed_++); });
    if (below(2)) return;
    draw(s.bias, 1, true, [](int) { return 0; });
    s.bias_queries = below(3) ? p.queries : 1, s.bias_keys = below(4) ? p.keys : 1, s.wide_bias = below(2);
    const int64_t count = int64_t{s.bias.batch} * s.bias.heads * s.bias_queries * s.bias_keys;
    s.bias.data = static_cast<char*>(hold(random_numbers(s.wide_bias ? DType::kF32 : p.dtype, count)));
    fill_bias(p, count);
  }

  uint64_t seed_;
  std::vector<Buffer> held_;
};

// Calls run(job) on a corrupt table and then on the job, each time with results that are NaN.
template <typename Run>
unsigned check(Drawn& drawn, Pass pass, Run run) {
  Attention& p = drawn.p;
  p.pass = pass;
  for (const bool corrupt : {true, false}) {
    for (int i = 0; i < p.outputs(); ++i)
      p.results[i] = drawn.spoiled(2 * p.own_row(p.batch, 0, 0) * p.dim(p.summed(i)));
    Attention job = p;
    std::vector<int32_t> codes(drawn.tiles + 1, kEmpty);
    codes[drawn.tiles / 2] = INT32_MIN, codes[0] = p.mask.capacity, codes[drawn.tiles * 3 / 4] = INT32_MAX;
    const Buffer table = upload(codes);
    if (corrupt) job.mask.tiles.data = static_cast<const int32_t*>(table.get());
    if (!corrupt || drawn.tiles) MUST(run(job));
    MUST(cudaDeviceSynchronize());
  }
  return drawn.reference.wrong(p, 0) + (p.outputs() == 2 ? drawn.reference.wrong(p, 1) : 0);
}

void check_passes(Drawn& drawn, Device device, Tally& tally) {
  // The first makes even small jobs have splits and several sections.
  const Splitting splitting =
      drawn.below(2) ? Splitting{528, 1, 300'000} : Splitting::over(device.multiprocessors);
  device.hopper &= drawn.below(3) > 0;
  const std::string what =
      format("splits of %d, Hopper %d, ", splitting.least, device.hopper) + drawn.describe();
  std::vector<Pass> passes = backward_passes(drawn.p);
  passes.insert(passes.begin(), Pass::kForward);
  for (const Pass pass : passes) {
    const auto run_pass = [&](const Attention& job) {
      return run({job, splitting, drawn.spoiled(Scheduled(job, splitting, nullptr).scratch_bytes)}, device,
                 nullptr);
    };
    tally.record(check(drawn, pass, run_pass), format("pass %d, ", int(pass)) + what);
  }
  Attention& p = drawn.p;
  if (!p.scoring.bias.data) return;
  p.results[0] = drawn.spoiled(4 * p.scoring.bias.batch * p.scoring.bias.heads * int64_t{p.queries} * p.keys);
  MUST(bias_gradient(p, nullptr));
  tally.record(drawn.reference.wrong_of_bias(p), "the bias, " + what);
}

void check_decoding(Drawn& drawn, Tally& tally) {
  Device device;
  MUST(current_device(&device));
  for (const int slots : {1, kEmulated ? 7 : 264}) {
    const auto run = [&](const Attention& job) {
      return decode({job, slots, drawn.spoiled(Decoding(job, slots, nullptr).scratch_bytes)}, device,
                    nullptr);
    };
    tally.record(check(drawn, Pass::kForward, run),
                 format("decoding in %d slots, ", slots) + drawn.describe());
  }
}

}  // namespace

int main(int argc, char** argv) {
  Tally tally(argc, argv);
  const Shape shapes[] = {
      {1, 1, 1, 1, 1, 1},      {2, 1, 300, 8, 2, 1},   {1, 5, 700, 6, 1, 2},   {2, 16, 140, 5, 1, 1},
      {2, 128, 33, 2, 1, 1},   {1, 130, 520, 2, 1, 2}, {1, 777, 256, 1, 1, 3}, {3, 500, 641, 4, 2, 2},
      {2, 768, 768, 3, 1, 1},  {3, 3, 17000, 6, 2, 3}, {1, 70, 9000, 2, 2, 1}, {1, 2300, 2200, 1, 1, 9},
      {1, 6, 40000, 1, 1, 40}, {18, 24, 260, 2, 1, 1},
  };
  const std::pair<int, int> features[] = {{64, 64}, {128, 128}, {256, 256}, {8, 24}, {120, 72}, {192, 128}};
  for (const Shape& s : shapes) {
    const int64_t size = int64_t{s.batch} * s.heads * s.queries * s.keys;
    if (kEmulated && size > 200000) continue;
    for (int i = 0; i < (size > 200000 ? 18 : 48); ++i) {
      for (const bool decodes : {false, true}) {
        const uint64_t seed = size << 20 | i << 12 | decodes << 11;
        if ((decodes && s.queries > Decoding::kMostQueries) || !tally.wants_next()) continue;
        Drawn drawn(s, features[i % 6].first, features[i % 6].second, decodes, seed);
        decodes ? check_decoding(drawn, tally) : check_passes(drawn, crowded_device(), tally);
      }
    }
    tally.report(format("%d x %d heads of %d by %d", s.batch, s.heads, s.queries, s.keys));
  }
  return tally.status();
}
