#include "common/xla_cuda.h"
#include "semi/cuda_kernels.h"
#include "semi/handlers.h"

namespace jaxsparse::semi {
namespace {

struct Scratch {
  void* data = nullptr;
  int64_t size = 0;
};

ffi::Error read_scratch(ffi::RemainingRets results, Scratch* scratch) {
  if (results.empty()) return ffi::Error::Success();
  auto given = results.get<ffi::AnyBuffer>(0);
  if (given.has_error()) return given.error();
  const ffi::AnyBuffer buffer = **given;
  if (results.size() > 1 || buffer.element_type() != ffi::U8 || !is_aligned(buffer.untyped_data(), 16))
    return invalid("expected at most one buffer of scratch, of bytes and aligned to 16",
                   {{"scratch", buffer}});
  *scratch = {buffer.untyped_data(), int64_t(buffer.element_count())};
  return ffi::Error::Success();
}

using In = ffi::AnyBuffer;
using Out = ffi::Result<ffi::AnyBuffer>;

ffi::Error multiply(cudaStream_t stream, const Matmul& p, In x, In values, Options options, Scratch scratch) {
  Device device;
  JAXSPARSE_CHECK(to_error(current_device(&device)));
  const Plan plan = choose_plan(p, device, options.portable, scratch.size);
  const bool bytes = size_of(p.values_dtype) == 1;
  if (bytes ? p.dtype == DType::kF32 || (p.dtype == DType::kF8 && plan.kernel == Kernel::kDecoded)
            : options.scales > 0) {
    return invalid(
        "on a GPU, only values of 8 or 4 bits take scales, they do not meet float32, and they meet fp8 only "
        "in "
        "aligned rows on Hopper",
        {{"x", x}, {"values", values}});
  }
  return to_error(matmul(p, plan, device, scratch.data, stream));
}

ffi::Error run_matmul(cudaStream_t stream, const Extras& extras, In x, In values, In meta,
                      ffi::RemainingArgs rest, Options options, Out y, ffi::RemainingRets results) {
  Matmul p;
  JAXSPARSE_CHECK(read_matmul(extras, x, values, meta, rest, *y, options, &p));
  Scratch scratch;
  JAXSPARSE_CHECK(read_scratch(results, &scratch));
  return multiply(stream, p, x, values, options, scratch);
}

// Takes the buffers as those of x @ w, whichever of them a ragged product writes.
ffi::Error read_ragged(In x, In values, In meta, In sizes, ffi::RemainingArgs rest, Options options,
                       RaggedOptions ragged, In y, In scratch, Matmul* p) {
  Extras extras;
  JAXSPARSE_CHECK(extras.read_ragged(sizes, rest, ragged));
  JAXSPARSE_CHECK(read_matmul(extras, x, values, meta, rest, y, options, p));
  return read_ragged_scratch(scratch, &p->ragged);
}

ffi::Error run_ragged(cudaStream_t stream, In x, In values, In meta, In sizes, ffi::RemainingArgs rest,
                      Options options, RaggedOptions ragged, Out y, Out scratch) {
  Matmul p;
  JAXSPARSE_CHECK(read_ragged(x, values, meta, sizes, rest, options, ragged, *y, *scratch, &p));
  return multiply(stream, p, x, values, options, {});
}

template <bool Sampled>
ffi::Error run_ragged_backward(cudaStream_t stream, In first, In second, In meta, In sizes,
                               ffi::RemainingArgs rest, Options options, RaggedOptions ragged, Out result,
                               Out scratch) {
  const In x = Sampled ? first : *result, values = Sampled ? *result : second, y = Sampled ? second : first;
  Matmul p;
  JAXSPARSE_CHECK(read_ragged(x, values, meta, sizes, rest, options, ragged, y, *scratch, &p));
  Device device;
  JAXSPARSE_CHECK(to_error(current_device(&device)));
  const bool plain = !p.layer && !p.out.scale && !p.out.bias && p.out.activation == Activation::kNone;
  if (!device.hopper || !plain || !rows_aligned(p) || size_of(p.dtype) != 2 || p.values_dtype != p.dtype ||
      p.out.dtype != p.dtype) {
    return invalid("this product needs Hopper, one 16-bit dtype, aligned rows, and no layers or epilogue",
                   {{"x", x}, {"values", values}, {"y", y}});
  }
  p.x = first.untyped_data(), p.out.y = result->untyped_data();
  return to_error(Sampled ? ragged_sampled(p, second.untyped_data(), device, stream)
                          : ragged_transposed(p, ragged_tokens(p, transposed_tiles()), device, stream));
}

ffi::Error run_convert(cudaStream_t stream, const Convert& p) { return to_error(convert(p, stream)); }

ffi::Error run_transposable(cudaStream_t stream, const Transposable& p) {
  return to_error(transposable(p, stream));
}

using Cuda = Conversions<cudaStream_t, run_convert, run_transposable>;

XLA_FFI_DEFINE_HANDLER(kMatmul, Products<run_matmul>::whole,
                       (matmul_binding<Stream, false, false>().RemainingRets()), {kRecordable});
XLA_FFI_DEFINE_HANDLER(kLayerMatmul, Products<run_matmul>::layer,
                       (matmul_binding<Stream, true, false>().RemainingRets()), {kRecordable});
XLA_FFI_DEFINE_HANDLER(kGroupMatmul, Products<run_matmul>::groups,
                       (matmul_binding<Stream, false, true>().RemainingRets()), {kRecordable});
XLA_FFI_DEFINE_HANDLER(kLayerGroupMatmul, Products<run_matmul>::layer_groups,
                       (matmul_binding<Stream, true, true>().RemainingRets()), {kRecordable});
XLA_FFI_DEFINE_HANDLER(kRagged, run_ragged, (ragged_binding<Stream, 2>()), {kRecordable});
XLA_FFI_DEFINE_HANDLER(kRaggedTransposed, run_ragged_backward<false>, (ragged_binding<Stream, 2>()),
                       {kRecordable});
XLA_FFI_DEFINE_HANDLER(kRaggedSampled, run_ragged_backward<true>, (ragged_binding<Stream, 2>()),
                       {kRecordable});
XLA_FFI_DEFINE_HANDLER(kPack, Cuda::pack, (conversion_binding<Stream, 1, 2>()), {kRecordable});
XLA_FFI_DEFINE_HANDLER(kGather, Cuda::gather, (conversion_binding<Stream, 2, 1>()), {kRecordable});
XLA_FFI_DEFINE_HANDLER(kExpand, Cuda::expand, (conversion_binding<Stream, 2, 1>()), {kRecordable});
XLA_FFI_DEFINE_HANDLER(kSparsify, Cuda::sparsify, (conversion_binding<Stream, 1, 4>()), {kRecordable});
XLA_FFI_DEFINE_HANDLER(kTranspose, Cuda::transpose, (conversion_binding<Stream, 3, 1>()), {kRecordable});

}  // namespace

Handlers cuda_handlers() {
  return {{"jaxsparse_semi_matmul", kMatmul},
          {"jaxsparse_semi_layer_matmul", kLayerMatmul},
          {"jaxsparse_semi_group_matmul", kGroupMatmul},
          {"jaxsparse_semi_layer_group_matmul", kLayerGroupMatmul},
          {"jaxsparse_semi_ragged", kRagged},
          {"jaxsparse_semi_ragged_transposed", kRaggedTransposed},
          {"jaxsparse_semi_ragged_sampled", kRaggedSampled},
          {"jaxsparse_semi_pack", kPack},
          {"jaxsparse_semi_gather", kGather},
          {"jaxsparse_semi_expand", kExpand},
          {"jaxsparse_semi_sparsify", kSparsify},
          {"jaxsparse_semi_transpose", kTranspose}};
}

}  // namespace jaxsparse::semi
