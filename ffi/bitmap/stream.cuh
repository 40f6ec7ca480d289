// The main loop of the bitmap products for few tokens, x @ w and x @ w.T. It takes any shape.
//
// A block owns the outputs of one line of tiles: a strip for x @ w, and a tile of each strip for x @ w.T. Its
// warps, and those of any other blocks that share the line, take turns at the tiles. A warp copies, scans,
// decodes and multiplies a tile by itself, so none waits for another.
//
// Decoding is bound by how many instructions it issues. So tensor cores count the bits before each register's
// middle: one product of single bits gives four addresses to each lane.
#pragma once

#include "bitmap/cuda_kernels.h"
#include "bitmap/decode.cuh"
#include "common/copy.cuh"
#include "gemm/epilogue.cuh"

namespace jaxsparse::bitmap {

template <int Tokens, int Warps, bool Transposed = false>
struct StreamTile {
  static constexpr bool kTransposed = Transposed;
  static constexpr int kTokens = Tokens, kWarps = Warps, kOctets = ceil_div(Tokens, 8);
  static constexpr int kFeatures = Transposed ? kTileRows : kStrip, kInputs = kTileEntries / kFeatures;
  static constexpr int kBlockK = Warps * kInputs;
};

struct StreamMatmul : Matmul {
  Grid grid;
  Divisor split_k;
  bool aligned_x, aligned_bits, aligned_values, prefetches;

  template <typename Tile>
  cudaError_t prepare(const Matmul& p, const Plan& plan, cudaStream_t stream) {
    static_cast<Matmul&>(*this) = p;
    split_k = Divisor(plan.split_k), prefetches = plan.prefetches;
    aligned_x = is_aligned(x, 16) && int64_t{inputs()} * size_of(dtype) % 16 == 0;
    aligned_bits = is_aligned(bits, 16) && n % 8 == 0, aligned_values = is_aligned(values, 16);
    return make_grid(&grid, p, outputs(), Tile::kFeatures, Tile::kTokens, /*whole_boxes=*/false, stream);
  }
};

// One warp's work, on x of type T and values of Size bytes.
template <typename T, int Size, typename Tile>
class Stream {
  static constexpr bool kTransposed = Tile::kTransposed;
  static constexpr int kStages = 2, kOctets = Tile::kOctets, kFragments = Tile::kFeatures / 16;
  // A warp's shared memory holds the index of one tile, and then its stages. The index has, for each lane of
  // the decoder and each patch, the four addresses where its words' values start, and then those words.
  static constexpr int kWords = 32 * 16, kIndex = kWords + 32 * 8;
  static constexpr int kXBytes = Tile::kInputs * sizeof(T), kXPitch = kXBytes + 16;  // against bank conflicts
  static constexpr int kBits = slot_bytes(1, Size), kX = kBits + 4 * kStrip,
                       kStage = kX + Tile::kTokens * kXPitch;
  static constexpr int kOwnBytes = kIndex + kStages * kStage, kXLanes = kXBytes / 16;

 public:
  using Sums = AccTile<float, Tile::kFeatures>;
  static constexpr int kSharedBytes = Tile::kWarps * std::max(kOwnBytes, Sums::bytes(8 * kOctets));

  // The whole block calls this. It leaves its share of the sums in the returned tile, where each thread may
  // read the quads that are blockDim.x apart from its own on. `part` is the block's place among those of its
  // line.
  DEVICE static Sums run(const StreamMatmul& p, RowTile at, int part) {
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
    Stream stream(p, at, warp, part * Tile::kWarps + warp);
    if constexpr (Size == 1) {
      with_flag(p.values_dtype == DType::kF8, [&](auto fp8) { stream.multiply_all(fp8); });
    } else {
      stream.multiply_all(false);
    }
    __syncthreads();  // the sums go over the stages
    const Sums sums = {reinterpret_cast<float*>(ptx::shared_memory())};
    stream.put(sums, warp);
    __syncthreads();
#pragma unroll 1
    for (int i = threadIdx.x; i < min(Tile::kTokens, at.end - at.token) * sums.kQuads;
         i += 32 * Tile::kWarps) {
      const int token = i / sums.kQuads, feature = i % sums.kQuads * 4;
      sums.quad(token, feature) = sums.sum_of_parts(token, feature, 8 * kOctets, Tile::kWarps);
    }
    return sums;
  }

 private:
  DEVICE Stream(const StreamMatmul& p, RowTile at, int warp, int first)
      : p_(p),
        lane_(threadIdx.x % 32),
        matrix_(p.stored(at.matrix)),
        line_(at.feature / Tile::kFeatures),
        tokens_(at.end - at.token),
        first_(first),
        stride_(p.split_k.value * Tile::kWarps),
        steps_(kTransposed ? p.strips() : p.strip_tiles()),
        ends_(ends(first)),
        own_(ptx::shared_memory() + warp * kOwnBytes),
        values_(kept(static_cast<const char*>(p.values) + (p.values_offset(matrix_) * Size & ~int64_t{15}) +
                     16 * lane_)),
        bits_(kept(p.bits_of(matrix_) + int64_t{2 * tile(0) + lane_ / 8} * p.n + strip(0) * kStrip +
                   lane_ % 8 * 8)),
        x_(kept(static_cast<const T*>(p.x) + (at.row(p) + lane_ / kXLanes) * inputs() +
                lane_ % kXLanes * 16 / sizeof(T))) {
    const int q = lane_ / 4, t = lane_ % 4, entry = lane_ / 8 * 16 + t * 4 + q % 2;
    const uint32_t own = ptx::shared_address(own_);
    mine_ = {kept(16 * lane_),
             kept<int>(kX + lane_ / kXLanes * kXPitch + lane_ % kXLanes * 16),
             kept(min(Tile::kTokens, tokens_) - lane_ / kXLanes),
             kept(kBits + 4 * lane_),
             kept(own + 8 * entry),
             kept(own + kWords + 4 * entry),
             kept(own + 16 * q),
             kept(own + kWords + 8 * q),
             kept(kX + lane_ % 8 * kXPitch + lane_ / 8 * 16),
             kept(6 - 2 * t)};
    // A row of the first operand is a column's words, four times over. Column 2t + row of the second masks
    // the bits before a middle, in as many of those copies as a value has bytes.
#pragma unroll
    for (int byte = 0; byte < 2; ++byte)
      mine_.masks[byte] = kept(t < Size ? Patch<Size>::before_middle(q % 2, 2 * byte, q / 2) : 0);
  }

  // Hides where a value came from. The compiler would otherwise compute it again for every tile.
  template <typename V>
  DEVICE static V kept(V value) {
    using Bits = std::conditional_t<sizeof(V) == 8, unsigned long long, uint32_t>;
    return bit_cast<V>(__shfl_sync(~0u, bit_cast<Bits>(value), threadIdx.x % 32));
  }

  DEVICE int inputs() const { return kTransposed ? p_.n : p_.k; }
  DEVICE int strip(int step) const { return kTransposed ? step : line_; }
  DEVICE int tile(int step) const { return kTransposed ? line_ : step; }

  // How to copy a tile. The lanes work this out for 32 steps at once, and hand it round.
  struct Order {
    uint32_t piece;  // of 16 bytes, from the one with the matrix's first value, that has the tile's first
    int code;        // the bytes from there to the end of its values, above the kEdge flag and the skew
  };
  static constexpr int kEdge = 16;  // says that the tile cannot be copied in whole pieces with no test

  DEVICE Ends ends(int first) const {
    const int step = first + lane_ * stride_;
    return {p_, p_.offsets_of(matrix_), strip(step), tile(step), 1};
  }

  DEVICE Order next_orders(int first) {
    const int step = first + lane_ * stride_;
    if (first != first_) ends_ = ends(first);
    const Source<Size> source(p_, matrix_, ends_, 1);
    const int bytes = source.skew + source.count * Size;
    const bool plain = p_.aligned_x && p_.aligned_bits && p_.aligned_values &&
                       tile(step) < p_.k / kTileRows && strip(step) < p_.n / kStrip &&
                       source.start + bytes + 16 <= p_.values_offset(p_.stored_matrices()) * Size;
    return {uint32_t(source.start / 16 - p_.values_offset(matrix_) * Size / 16),
            bytes * 32 + (plain ? 0 : kEdge) + source.skew};
  }

  DEVICE void multiply_all(bool fp8) {
    const bool broken = p_.is_broken(matrix_);
    Order orders;
    int code = 0;
#pragma unroll 1
    for (int turn = 0, step = first_; step - stride_ < steps_; ++turn, step += stride_) {
      const int copied = code;  // of the tile that the last turn copied, and this one multiplies
      if (step < steps_) {
        if (turn % 32 == 0) orders = next_orders(step);
        code = __shfl_sync(~0u, orders.code, turn);
        copy(own_ + kIndex + turn % kStages * kStage, step, __shfl_sync(~0u, orders.piece, turn), code);
        if (p_.prefetches && turn > 0 && turn % 32 < 31) prefetch(orders, turn + 1);
      }
      ptx::copy_commit();
      if (turn == 0) continue;
      ptx::copy_wait<1>();
      __syncwarp();
      const uint32_t stage = ptx::shared_address(own_) + kIndex + (turn - 1) % kStages * kStage;
      sound_ &= (copied & 15) + index(stage, copied & 15) * Size == copied >> 5;
      __syncwarp();
      multiply(stage, fp8);
      __syncwarp();
    }
    sound_ &= !broken;
  }

  // Each lane asks L2 for one line of a tile's values.
  DEVICE void prefetch(const Order& orders, int turn) const {
    const uint64_t piece = __shfl_sync(~0u, orders.piece, turn);
    if (8 * mine_.piece < __shfl_sync(~0u, orders.code, turn) >> 5)
      ptx::prefetch(values_ + 16 * piece + 7 * mine_.piece);
  }

  // Starts to copy a tile's values, bits and inputs. Rows past the last token keep what they held, which
  // reaches only sums that are never stored.
  DEVICE void copy(char* stage, int step, uint32_t piece, int code) const {
    const char* const values = values_ + uint64_t{piece} * 16;
    const uint16_t* const bits = bits_ + uint64_t{2u * step} * uint32_t(kTransposed ? kStrip / 2 : p_.n);
    const int bytes = (code >> 5) - mine_.piece;
    char *const to = stage + mine_.piece, *const x = stage + mine_.x_piece;
    const auto row = [&](int top) { return x_ + step * Tile::kInputs + int64_t{top} * inputs(); };
    if (__builtin_expect(!(code & kEdge), 1)) {
#pragma unroll
      for (int i = 0; i < kTileEntries * Size + 16; i += 512)
        ptx::copy_async_if<true>(i < bytes, ptx::shared_address(to) + kLead + i, values + i);
      ptx::copy_async_if(mine_.piece < 4 * kStrip, ptx::shared_address(to) + kBits, bits);
#pragma unroll
      for (int top = 0; top < Tile::kTokens; top += 32 / kXLanes)
        ptx::copy_async_if(top < mine_.tokens, ptx::shared_address(x) + top * kXPitch, row(top));
      return;
    }
#pragma unroll 1
    for (int i = 0; i < bytes; i += 512) copy_piece(to + kLead + i, values + i, bytes - i, p_.aligned_values);
    const int columns = min(8, p_.n - strip(step) * kStrip - lane_ % 8 * 8);
    if (lane_ < 16) {
      copy_piece(to + kBits, reinterpret_cast<const char*>(bits),
                 2 * tile(step) + lane_ / 8 < p_.words() ? 2 * columns : 0, p_.aligned_bits);
    }
    const int left = min(Tile::kInputs, inputs() - step * Tile::kInputs) * sizeof(T) - lane_ % kXLanes * 16;
#pragma unroll 1
    for (int top = 0; top < mine_.tokens; top += 32 / kXLanes)
      copy_piece(x + top * kXPitch, reinterpret_cast<const char*>(row(top)), left, p_.aligned_x);
  }

  // Writes the index of the tile in a stage, and returns how many bits it has.
  DEVICE int index(uint32_t stage, int skew) const {
    const TileScan scan(ptx::load_shared<uint32_t>(stage + mine_.bits),
                        ptx::load_shared<uint32_t>(stage + mine_.bits + 2 * kStrip));
    const uint32_t values = stage + kLead + skew;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const Vector<uint32_t, 2> starts = {{ptx::dot_halves(scan.starts[i], Size, values),
                                           ptx::dot_halves(scan.starts[i], Size << 8, values)}};
      ptx::store_shared(mine_.put_starts + 16 * i, starts),
          ptx::store_shared(mine_.put_words + 8 * i, scan.words[i]);
    }
    return scan.count;
  }

  DEVICE Patch<Size> load_patch(int index) const {
    const auto starts = ptx::load_shared<Vector<uint32_t, 4>>(mine_.starts + 128 * index);
    const auto words = ptx::load_shared<Vector<uint32_t, 2>>(mine_.words + 64 * index);
    uint32_t middles[2][4];
#pragma unroll
    for (int byte = 0; byte < 2; ++byte)
      ptx::count_common_bits(middles[byte], words.at, mine_.masks[byte], starts.at);
    Patch<Size> patch;
    patch.load(words.at[0], words.at[1], [&](int row, int j) { return middles[j / 2][j % 2 * 2 + row]; });
    return patch;
  }

  DEVICE void multiply(uint32_t stage, bool fp8) {
    if constexpr (sizeof(T) == 4) {
      multiply_floats(stage + kX);
    } else {
      uint32_t b[kOctets][4];
#pragma unroll
      for (int patch = 0; patch < 4; ++patch) {
#pragma unroll
        for (int octet = 0; octet < kOctets; ++octet) {
          if (patch % (kTransposed ? 2 : 4) == 0)
            ptx::load_matrices(b[octet], stage + mine_.x + 8 * octet * kXPitch + 32 * patch);
        }
        uint32_t a[2][4];
        load_patch(patch).template fragments<T>(a, fp8, mine_.shift);
#pragma unroll
        for (int row = 0; row < 2; ++row) {
          uint32_t turned[4];
#pragma unroll
          for (int j = 0; j < 4; ++j)
            turned[j] = kTransposed ? ptx::transpose_matrix(a[row][j / 2 + j % 2 * 2]) : a[row][j];
          const int inputs = kTransposed ? patch % 2 : row;
#pragma unroll
          for (int octet = 0; octet < kOctets; ++octet)
            ptx::mma<T>(acc_[kTransposed ? row : patch][octet], turned, b[octet][2 * inputs],
                        b[octet][2 * inputs + 1]);
        }
      }
    }
  }

  // Tensor cores would round float32, so each lane sums its own rows of its own columns.
  DEVICE void multiply_floats(uint32_t x) {
#pragma unroll
    for (int index = 0; index < 4; ++index) {
      const Patch<Size> patch = load_patch(index);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const Vector<float, 2> w[] = {patch.floats(j / 2, j % 2 * 2), patch.floats(j / 2, j % 2 * 2 + 1)};
#pragma unroll
        for (int token = 0; token < Tile::kTokens; ++token) {
          const auto inputs =
              ptx::load_shared<Vector<float, 2>>(x + token * kXPitch + 32 * j + lane_ % 4 * 8);
#pragma unroll
          for (int i = 0; i < 4; ++i) floats_[index][token][i / 2] += w[i / 2].at[i % 2] * inputs.at[i % 2];
        }
      }
    }
  }

  DEVICE void put(const Sums& sums, int warp) {
    if constexpr (sizeof(T) ==
                  4) {  // adds the sums of each column's four lanes, into the layout of tensor cores
#pragma unroll
      for (int j = 0; j < 8 * Tile::kTokens; ++j) {
        const int patch = j / 2 % 4, token = j / 8;
        float sum = floats_[patch][token][j % 2];
        sum += __shfl_xor_sync(~0u, sum, 1), sum += __shfl_xor_sync(~0u, sum, 2);
        if (token % 8 / 2 == lane_ % 4) acc_[patch][token / 8][j % 2 * 2 + token % 2] = sum;
      }
    }
#pragma unroll
    for (int j = 0; j < kFragments * kOctets; ++j) {
      float fragment[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) fragment[i] = sound_ ? acc_[j / kOctets][j % kOctets][i] : NAN;
      sums.put_fragment(8 * (warp * kOctets + j % kOctets), 16 * (j / kOctets), fragment);
    }
  }

  const StreamMatmul& p_;
  const int lane_, matrix_, line_, tokens_, first_, stride_, steps_;
  Ends ends_;  // of the lane's step among 32; the first are loaded before anything else is worked out
  char* const own_;
  const char* const values_;
  const uint16_t* const bits_;  // these three are the lane's places in the first tile of the line
  const T* const x_;
  struct {
    int piece, x_piece, tokens;      // what the lane copies: where in a stage, and while `top` is below what
    int bits;                        // where in a stage it reads words to scan
    uint32_t put_starts, put_words;  // where in the index it writes those
    uint32_t starts, words;          // and where it reads for the first patch
    int x;                           // its row of inputs in a stage, for load_matrices
    int shift;                       // as Patch::fragments takes it
    uint32_t masks[2];
  } mine_;
  float acc_[kFragments][kOctets][4] = {}, floats_[4][sizeof(T) == 4 ? Tile::kTokens : 1][2] = {};
  bool sound_ = true;
};

// Calls fn(tile, a value of x's type, the values' size as a constant) for a plan on one of these tiles.
template <typename HalfTiles, typename FloatTiles, typename Fn>
cudaError_t with_stream_types(const Matmul& p, const Plan& plan, Fn fn) {
  if (p.dtype == DType::kF32)
    return FloatTiles::with(plan.tile,
                            [&](auto tile) { return fn(tile, float{}, std::integral_constant<int, 4>()); });
  return HalfTiles::with(plan.tile, [&](auto tile) { return with_half_types(p, tile, fn); });
}

}  // namespace jaxsparse::bitmap
