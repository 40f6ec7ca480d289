#include <algorithm>
#include <cmath>

#include "attention/cuda_kernels.h"
#include "attention/handlers.h"
#include "common/xla_cuda.h"

namespace jaxsparse::attention {
namespace {

using Buffer = ffi::AnyBuffer;
using Result = ffi::Result<Buffer>;

bool is_like(const Buffer& buffer, ffi::DataType type, std::initializer_list<int64_t> shape) {
  const auto found = buffer.dimensions();
  return buffer.element_type() == type &&
         std::equal(found.begin(), found.end(), shape.begin(), shape.end()) &&
         is_aligned(buffer.untyped_data(), 16);
}

bool like_queries(const Buffer& buffer, const Attention& p) {
  return is_like(buffer, p.dtype == DType::kBF16 ? ffi::BF16 : ffi::F16,
                 {p.batch, p.queries, p.heads, p.head_dim});
}

bool like_keys(const Buffer& buffer, const Attention& p) {
  return is_like(buffer, p.dtype == DType::kBF16 ? ffi::BF16 : ffi::F16,
                 {p.batch, p.keys, p.kv_heads, p.head_dim});
}

bool like_statistics(const Buffer& buffer, const Attention& p) {
  return is_like(buffer, ffi::F32, {p.batch, p.heads, p.rows() * kTile});
}

int64_t scratch_bytes(bool backward, Attention p, Splitting splitting) {
  const double lines = std::max(p.rows(), p.columns());
  if (std::max({double(p.batch) * p.heads * lines, double(p.heads) * p.head_dim,
                double(p.heads / p.kv_heads) * p.rows() * p.columns(),
                double(p.mask_batch) * p.mask_heads * p.capacity}) > kMaxDimension)
    return 0;
  const auto of = [&](Pass pass) { return p.pass = pass, Scheduled(p, splitting, nullptr).scratch_bytes; };
  return backward ? std::max(of(Pass::kQueries), of(Pass::kKeys)) : of(Pass::kForward);
}

ffi::Error read_job(const Buffer& q, const Buffer& k, const Buffer& v, const Buffer& tiles,
                    const Buffer& bits, const Buffer& scratch, float scale, bool backward, Attention* job) {
  const auto refuse = [&](const char* rule) {
    return invalid(rule, {{"q", q}, {"k", k}, {"v", v}, {"tiles", tiles}, {"bits", bits}});
  };
  for (const Buffer* buffer : {&q, &k, &tiles, &bits}) {
    const auto shape = buffer->dimensions();
    if (shape.size() != (buffer == &bits ? 5 : 4) ||
        std::any_of(shape.begin(), shape.end(),
                    [](int64_t size) { return size < 1 || size > kMaxDimension; }))
      return refuse("expected four dimensions, or five for bits, with sizes from 1 to 2^31");
  }
  const auto size = [](const Buffer& buffer, int axis) { return int(buffer.dimensions()[axis]); };
  Attention& p = *job = {size(q, 0),
                         size(q, 1),
                         size(k, 1),
                         size(q, 2),
                         size(k, 2),
                         size(q, 3),
                         size(tiles, 0),
                         size(tiles, 1),
                         size(bits, 2),
                         dtype_of(q).value_or(DType::kF32),
                         scale,
                         q.untyped_data(),
                         k.untyped_data(),
                         v.untyped_data(),
                         static_cast<const int32_t*>(tiles.untyped_data()),
                         static_cast<const uint32_t*>(bits.untyped_data())};
  if (!like_queries(q, p) || !like_keys(k, p) || !like_keys(v, p) || p.heads % p.kv_heads ||
      (p.head_dim != 64 && p.head_dim != 128))
    return refuse("q, k and v must be bfloat16 or float16, with whole groups of heads of 64 or 128");
  if ((p.mask_batch > 1 && p.mask_batch != p.batch) || (p.mask_heads > 1 && p.mask_heads != p.heads) ||
      !is_like(tiles, ffi::S32, {p.mask_batch, p.mask_heads, p.rows(), p.columns()}) ||
      !is_like(bits, ffi::U32, {p.mask_batch, p.mask_heads, p.capacity, kTile, kTile / 32}))
    return refuse("the mask does not suit the queries and keys");
  if (!(scale > 0 && std::isfinite(p.scale_base_2()))) return refuse("the scale must be positive and finite");
  const int64_t needed = scratch_bytes(backward, p, {0});
  if (!needed) return refuse("there are 2^31 tiles or more");
  if (!is_aligned(scratch.untyped_data(), 16)) return refuse("the scratch must be aligned");
  return check_scratch(scratch, needed);
}

cudaError_t run_pass(Attention p, Pass pass, void* first, void* second, const Buffer& scratch, bool portable,
                     cudaStream_t stream) {
  Device device;
  JAXSPARSE_TRY(current_device(&device));
  device.hopper &= !portable;
  p.pass = pass, p.results[0] = first, p.results[1] = second;
  // A program that was lowered for a smaller GPU has scratch for fewer splits.
  Splitting splitting = Splitting::over(device.multiprocessors);
  while (splitting.slots && Scheduled(p, splitting, nullptr).scratch_bytes > int64_t(scratch.size_bytes()))
    splitting.slots /= 2;
  return run({p, splitting, scratch.untyped_data()}, device, stream);
}

ffi::Error run_forward(cudaStream_t stream, Buffer q, Buffer k, Buffer v, Buffer tiles, Buffer bits,
                       Result result, Result lse, Result scratch, float scale, bool portable) {
  Attention p;
  JAXSPARSE_CHECK(read_job(q, k, v, tiles, bits, *scratch, scale, false, &p));
  if (!like_queries(*result, p) || !like_statistics(*lse, p))
    return invalid("the results do not suit q", {{"q", q}, {"result", *result}, {"lse", *lse}});
  p.lse = static_cast<float*>(lse->untyped_data());
  return to_error(run_pass(p, Pass::kForward, result->untyped_data(), nullptr, *scratch, portable, stream));
}

ffi::Error run_backward(cudaStream_t stream, Buffer q, Buffer k, Buffer v, Buffer tiles, Buffer bits,
                        Buffer cotangent, Buffer lse, Buffer deltas, Result of_q, Result of_k, Result of_v,
                        Result scratch, float scale, bool portable) {
  Attention p;
  JAXSPARSE_CHECK(read_job(q, k, v, tiles, bits, *scratch, scale, true, &p));
  if (!like_queries(cotangent, p) || !like_statistics(lse, p) || !like_statistics(deltas, p))
    return invalid("these do not suit q", {{"cotangent", cotangent}, {"lse", lse}, {"deltas", deltas}});
  if (!like_queries(*of_q, p) || !like_keys(*of_k, p) || !like_keys(*of_v, p))
    return invalid("the gradients must be like q, k and v", {{"q", *of_q}, {"k", *of_k}, {"v", *of_v}});
  p.cotangent = cotangent.untyped_data(), p.lse = static_cast<float*>(lse.untyped_data());
  p.deltas = static_cast<const float*>(deltas.untyped_data());
  JAXSPARSE_CHECK(
      to_error(run_pass(p, Pass::kQueries, of_q->untyped_data(), nullptr, *scratch, portable, stream)));
  return to_error(
      run_pass(p, Pass::kKeys, of_k->untyped_data(), of_v->untyped_data(), *scratch, portable, stream));
}

template <int Operands>
auto binding() {
  return operands<Stream, Operands>().template Ret<Buffer>().template Ret<Buffer>().template Ret<Buffer>();
}

XLA_FFI_DEFINE_HANDLER(kForward, run_forward, binding<5>().Attr<float>("scale").Attr<bool>("portable"),
                       {kRecordable});
XLA_FFI_DEFINE_HANDLER(kBackward, run_backward,
                       binding<8>().Ret<Buffer>().Attr<float>("scale").Attr<bool>("portable"), {kRecordable});

}  // namespace

Handlers cuda_handlers() {
  return {{"jaxsparse_attention_forward", kForward}, {"jaxsparse_attention_backward", kBackward}};
}

int64_t scratch_bytes(bool backward, int batch, int queries, int keys, int heads, int kv_heads, int head_dim,
                      int mask_batch, int mask_heads, int multiprocessors) {
  return scratch_bytes(backward, {batch, queries, keys, heads, kv_heads, head_dim, mask_batch, mask_heads},
                       Splitting::over(multiprocessors));
}

}  // namespace jaxsparse::attention
