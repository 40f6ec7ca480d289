#include <algorithm>
#include <cmath>

#include "attention/cuda_kernels.h"
#include "attention/handlers.h"
#include "common/xla_cuda.h"

namespace jaxsparse::attention {

struct Settings {
  float scale, cap;
  int64_t dropped;
  int32_t length, given;
  bool portable;
};

}  // namespace jaxsparse::attention

XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(jaxsparse::attention::Settings, StructMember<float>("scale"),
                                      StructMember<float>("cap"), StructMember<int64_t>("dropped"),
                                      StructMember<int32_t>("length"), StructMember<int32_t>("given"),
                                      StructMember<bool>("portable"));

namespace jaxsparse::attention {
namespace {

using Buffer = ffi::AnyBuffer;
using Result = ffi::Result<Buffer>;
using Shape = std::vector<int64_t>;

bool is_like(const Buffer& buffer, ffi::DataType type, const Shape& shape, int alignment = 16) {
  const auto found = buffer.dimensions();
  return buffer.element_type() == type &&
         std::equal(found.begin(), found.end(), shape.begin(), shape.end()) &&
         is_aligned(buffer.untyped_data(), alignment);
}

// Returns a dimension, or 1 if it is missing or not from 1 to 2^31, so that no shape made of it fits.
int size(const Buffer& buffer, size_t axis) {
  const auto shape = buffer.dimensions();
  return axis < shape.size() && shape[axis] >= 1 && shape[axis] <= kMaxDimension ? shape[axis] : 1;
}

ffi::DataType type_of(const Attention& p) { return p.dtype == DType::kBF16 ? ffi::BF16 : ffi::F16; }

bool like_queries(const Buffer& buffer, const Attention& p, int features) {
  return is_like(buffer, type_of(p), {p.batch, p.queries, p.heads, features});
}
bool like_keys(const Buffer& buffer, const Attention& p, int features) {
  return is_like(buffer, type_of(p), {p.batch, p.keys, p.kv_heads, features});
}
bool like_statistics(const Buffer& buffer, const Attention& p) {
  return is_like(buffer, ffi::F32, {p.batch, p.heads, p.rows() * kTile});
}

bool is_too_large(const Attention& p) {
  const double tokens = std::max(p.queries, p.keys), lines = std::max(p.rows(), p.columns());
  return std::max({2.0 * p.batch * p.heads * lines, double(p.batch) * tokens, double(p.heads) * kMostHeadDim,
                   2.0 * tokens, double(p.heads / p.kv_heads) * p.rows() * p.columns(),
                   double(p.mask.tiles.batch) * p.mask.tiles.heads * p.mask.capacity}) > kMaxDimension;
}

int64_t scratch_bytes(bool backward, Attention p, Splitting splitting) {
  int64_t most = 0;
  for (const Pass pass : backward ? backward_passes(p) : std::vector{Pass::kForward})
    p.pass = pass, most = std::max(most, Scheduled(p, splitting, nullptr).scratch_bytes);
  return most;
}

// Takes the optional operands in turn.
class Optional {
 public:
  Optional(const Attention& p, const ffi::RemainingArgs& rest, int32_t given)
      : p_(p), rest_(rest), given_(given) {}

  std::optional<Buffer> next() {
    if (!(given_ >> bit_++ & 1)) return std::nullopt;
    const auto found = rest_.get<Buffer>(index_++);
    if (found.has_value()) return *found;
    error_ = found.error();
    return std::nullopt;
  }

  // `shape` is that of one plane.
  template <typename E>
  Planes<E> planes(const char* name, const std::optional<Buffer>& buffer, ffi::DataType type, Shape shape,
                   int alignment = 4) {
    if (!buffer) return {};
    const Planes<E> made = {static_cast<const E*>(buffer->untyped_data()),
                            size(*buffer, 0) > 1 ? p_.batch : 1, size(*buffer, 1) > 1 ? p_.heads : 1};
    shape.insert(shape.begin(), {made.batch, made.heads});
    if (!is_like(*buffer, type, shape, alignment))
      error_ = invalid("this operand does not suit the queries and keys", {{name, *buffer}});
    return made;
  }

  const ffi::Error& error() const { return error_; }

 private:
  const Attention& p_;
  const ffi::RemainingArgs& rest_;
  int32_t given_, bit_ = 0, index_ = 0;
  ffi::Error error_;
};

// With `whole`, the mask's table has the rows of the whole sequence.
ffi::Error read_optional(const ffi::RemainingArgs& rest, const Settings& settings, bool whole, Attention& p) {
  constexpr int kLabels = sizeof(Labels) / 4;
  Optional operands(p, rest, settings.given);
  Mask& mask = p.mask;
  Scoring& scoring = p.scoring;
  mask.length = settings.length;
  mask.tiles = operands.planes<int32_t>("tiles", operands.next(), ffi::S32,
                                        {ceil_div(whole ? mask.length : p.queries, kTile), p.columns()});
  const auto table = operands.next();
  mask.capacity = table ? size(*table, 2) : 0;
  const auto bits =
      operands.planes<uint32_t>("bits", table, ffi::U32, {mask.capacity, kTile, kTile / 32}, 16);
  mask.bits = bits.data;
  mask.reach = operands.planes<Reach>("reach", operands.next(), ffi::S32, {2});
  mask.query_labels =
      operands.planes<Labels>("query_labels", operands.next(), ffi::S32, {p.rows(), kLabels}, 16);
  mask.key_labels =
      operands.planes<Labels>("key_labels", operands.next(), ffi::S32, {p.columns(), kLabels}, 16);
  mask.offset = operands.planes<int32_t>("offset", operands.next(), ffi::S32, {});
  mask.key_lengths = operands.planes<int32_t>("key_lengths", operands.next(), ffi::S32, {});
  const auto bias = operands.next();
  if (bias) {
    scoring.bias_queries = size(*bias, 2) > 1 ? p.queries : 1,
    scoring.bias_keys = size(*bias, 3) > 1 ? p.keys : 1;
    scoring.wide_bias = bias->element_type() == ffi::F32;
  }
  scoring.bias = operands.planes<char>("bias", bias, scoring.wide_bias ? ffi::F32 : type_of(p),
                                       {scoring.bias_queries, scoring.bias_keys});
  scoring.slopes = operands.planes<float>("slopes", operands.next(), ffi::F32, {});
  scoring.seeds = operands.planes<uint32_t>("seeds", operands.next(), ffi::U32, {});
  JAXSPARSE_CHECK(operands.error());
  if (bits.batch != mask.tiles.batch || bits.heads != mask.tiles.heads ||
      !mask.query_labels.data != !mask.key_labels.data)
    return ffi::Error::InvalidArgument(
        "jaxsparse: bits must go with tiles, and the labels of queries with those of keys");
  return ffi::Error::Success();
}

ffi::Error read_job(const Buffer& q, const Buffer& k, const Buffer& v, const ffi::RemainingArgs& rest,
                    const Settings& settings, bool whole, Attention* job) {
  const auto refuse = [&](const char* rule) { return invalid(rule, {{"q", q}, {"k", k}, {"v", v}}); };
  Attention& p =
      *job = {size(q, 0),       size(q, 1),       size(k, 1),      size(q, 2),
              size(k, 2),       size(q, 3),       size(v, 3),      dtype_of(q).value_or(DType::kF32),
              q.untyped_data(), k.untyped_data(), v.untyped_data()};
  if (!like_queries(q, p, p.head_dim) || !like_keys(k, p, p.head_dim) || !like_keys(v, p, p.value_dim) ||
      p.heads % p.kv_heads || p.head_dim % 8 || p.value_dim % 8 ||
      std::max(p.head_dim, p.value_dim) > kMostHeadDim)
    return refuse(
        "q, k and v must be bfloat16 or float16, with whole groups of heads, of a multiple of 8 features up "
        "to 256");
  p.scoring.scale = settings.scale, p.scoring.cap = settings.cap, p.scoring.dropped = settings.dropped;
  if (!(settings.scale > 0 && std::isfinite(p.scoring.scale_base_2()) && settings.cap >= 0 &&
        std::isfinite(settings.cap)))
    return refuse("the scale must be positive and the cap not negative, and both finite");
  if (settings.dropped != p.scoring.dropped || settings.length < p.queries ||
      settings.length > kMaxDimension / 2 + 1)
    return refuse(
        "the share of dropout must be below 2^32, and the sequence from as long as the queries to 2^30");
  JAXSPARSE_CHECK(read_optional(rest, settings, whole, p));
  return is_too_large(p) ? refuse("there are 2^31 tiles or tokens, or more") : ffi::Error::Success();
}

ffi::Error check_aligned_scratch(const Buffer& scratch, int64_t needed) {
  if (!is_aligned(scratch.untyped_data(), 16))
    return invalid("the scratch must be aligned", {{"scratch", scratch}});
  return check_scratch(scratch, needed);
}

cudaError_t run_pass(Attention p, Pass pass, const Buffer& scratch, bool portable, cudaStream_t stream) {
  Device device;
  JAXSPARSE_TRY(current_device(&device));
  device.hopper &= !portable, p.pass = pass;
  // A program that was lowered for a smaller GPU has scratch for fewer splits.
  Splitting splitting = Splitting::over(device.multiprocessors);
  while (splitting.slots && Scheduled(p, splitting, nullptr).scratch_bytes > int64_t(scratch.size_bytes()))
    splitting.slots /= 2;
  return run({p, splitting, scratch.untyped_data()}, device, stream);
}

ffi::Error run_decoding(const Attention& p, const Buffer& scratch, cudaStream_t stream) {
  if (!Decoding::suits(p))
    return ffi::Error::InvalidArgument("jaxsparse: decoding takes neither dropout nor so many tokens");
  JAXSPARSE_CHECK(check_aligned_scratch(scratch, Decoding(p, 0, nullptr).scratch_bytes));
  Device device;
  JAXSPARSE_CHECK(to_error(current_device(&device)));
  int slots = Decoding::slots_of(device.multiprocessors);
  while (Decoding(p, slots, nullptr).scratch_bytes > int64_t(scratch.size_bytes())) slots /= 2;
  return to_error(decode({p, slots, scratch.untyped_data()}, device, stream));
}

template <bool Decodes>
ffi::Error run_forward(cudaStream_t stream, Buffer q, Buffer k, Buffer v, ffi::RemainingArgs rest,
                       Settings settings, Result result, Result lse, Result scratch) {
  Attention p;
  JAXSPARSE_CHECK(read_job(q, k, v, rest, settings, Decodes, &p));
  if (!like_queries(*result, p, p.value_dim) || !like_statistics(*lse, p))
    return invalid("the results do not suit q", {{"q", q}, {"result", *result}, {"lse", *lse}});
  p.lse = static_cast<float*>(lse->untyped_data()), p.results[0] = result->untyped_data();
  if (Decodes) return run_decoding(p, *scratch, stream);
  JAXSPARSE_CHECK(check_aligned_scratch(*scratch, scratch_bytes(false, p, {0})));
  return to_error(run_pass(p, Pass::kForward, *scratch, settings.portable, stream));
}

ffi::Error read_cotangent(const Buffer& cotangent, const Buffer& lse, const Buffer& deltas, Attention& p) {
  if (!like_queries(cotangent, p, p.value_dim) || !like_statistics(lse, p) || !like_statistics(deltas, p))
    return invalid("these do not suit q", {{"cotangent", cotangent}, {"lse", lse}, {"deltas", deltas}});
  p.cotangent = cotangent.untyped_data(), p.lse = static_cast<float*>(lse.untyped_data());
  p.deltas = static_cast<const float*>(deltas.untyped_data());
  return ffi::Error::Success();
}

ffi::Error run_backward(cudaStream_t stream, Buffer q, Buffer k, Buffer v, Buffer cotangent, Buffer lse,
                        Buffer deltas, ffi::RemainingArgs rest, Settings settings, Result of_q, Result of_k,
                        Result of_v, Result scratch) {
  Attention p;
  JAXSPARSE_CHECK(read_job(q, k, v, rest, settings, false, &p));
  JAXSPARSE_CHECK(read_cotangent(cotangent, lse, deltas, p));
  if (!like_queries(*of_q, p, p.head_dim) || !like_keys(*of_k, p, p.head_dim) ||
      !like_keys(*of_v, p, p.value_dim))
    return invalid("the gradients must be like q, k and v", {{"q", *of_q}, {"k", *of_k}, {"v", *of_v}});
  JAXSPARSE_CHECK(check_aligned_scratch(*scratch, scratch_bytes(true, p, {0})));
  for (const Pass pass : backward_passes(p)) {
    p.results[0] = (pass == Pass::kQueries  ? of_q
                    : pass == Pass::kValues ? of_v
                                            : of_k)
                       ->untyped_data(),
    p.results[1] = of_v->untyped_data();
    JAXSPARSE_CHECK(to_error(run_pass(p, pass, *scratch, settings.portable, stream)));
  }
  return ffi::Error::Success();
}

ffi::Error run_bias_gradient(cudaStream_t stream, Buffer q, Buffer k, Buffer v, Buffer cotangent, Buffer lse,
                             Buffer deltas, ffi::RemainingArgs rest, Settings settings, Result gradient) {
  Attention p;
  JAXSPARSE_CHECK(read_job(q, k, v, rest, settings, false, &p));
  JAXSPARSE_CHECK(read_cotangent(cotangent, lse, deltas, p));
  if (!p.scoring.bias.data ||
      !is_like(*gradient, ffi::F32, {p.scoring.bias.batch, p.scoring.bias.heads, p.queries, p.keys}))
    return invalid("the gradient needs a bias, and float32 for each query and key of its planes",
                   {{"gradient", *gradient}});
  p.results[0] = gradient->untyped_data();
  return to_error(bias_gradient(p, stream));
}

template <int Operands>
auto binding() {
  return operands<Stream, Operands>()
      .RemainingArgs()
      .template Attr<Settings>("settings")
      .template Ret<Buffer>();
}

XLA_FFI_DEFINE_HANDLER(kForward, run_forward<false>, binding<3>().Ret<Buffer>().Ret<Buffer>(), {kRecordable});
XLA_FFI_DEFINE_HANDLER(kDecode, run_forward<true>, binding<3>().Ret<Buffer>().Ret<Buffer>(), {kRecordable});
XLA_FFI_DEFINE_HANDLER(kBackward, run_backward, binding<6>().Ret<Buffer>().Ret<Buffer>().Ret<Buffer>(),
                       {kRecordable});
XLA_FFI_DEFINE_HANDLER(kBiasGradient, run_bias_gradient, binding<6>(), {kRecordable});

}  // namespace

Handlers cuda_handlers() {
  return {{"jaxsparse_attention_forward", kForward},
          {"jaxsparse_attention_decode", kDecode},
          {"jaxsparse_attention_backward", kBackward},
          {"jaxsparse_attention_bias_gradient", kBiasGradient}};
}

int64_t scratch_bytes(bool backward, int batch, int queries, int keys, int heads, int kv_heads, int dim,
                      int mask_batch, int mask_heads, int multiprocessors) {
  Attention p = {batch, queries, keys, heads, kv_heads, dim, dim};
  p.mask.tiles = {nullptr, mask_batch, mask_heads};
  return is_too_large(p) ? 0 : scratch_bytes(backward, p, Splitting::over(multiprocessors));
}

int64_t decoding_scratch_bytes(int batch, int queries, int keys, int heads, int kv_heads, int dim,
                               int multiprocessors) {
  const Attention p = {batch, queries, keys, heads, kv_heads, dim, dim};
  return Decoding::suits(p) && !is_too_large(p)
             ? Decoding(p, Decoding::slots_of(multiprocessors), nullptr).scratch_bytes
             : 0;
}

}  // namespace jaxsparse::attention
