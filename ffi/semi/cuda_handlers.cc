#include "common/xla_cuda.h"
#include "semi/cuda_kernels.h"
#include "semi/handlers.h"

namespace jaxsparse::semi {
namespace {

struct Scratch {
  void* data = nullptr;
  int64_t size = 0;
};

ffi::Error read_scratch(ffi::RemainingRets rest, Scratch* scratch) {
  if (rest.empty()) return ffi::Error::Success();
  auto given = rest.get<ffi::AnyBuffer>(0);
  if (given.has_error()) return given.error();
  const ffi::AnyBuffer buffer = **given;
  if (rest.size() > 1 || buffer.element_type() != ffi::U8 || !is_aligned(buffer.untyped_data(), 16))
    return invalid("expected at most one buffer of scratch, of bytes and aligned to 16",
                   {{"scratch", buffer}});
  *scratch = {buffer.untyped_data(), int64_t(buffer.element_count())};
  return ffi::Error::Success();
}

ffi::Error run_matmul(cudaStream_t stream, const Prefix& prefix, ffi::AnyBuffer x, ffi::AnyBuffer values,
                      ffi::AnyBuffer meta, ffi::RemainingArgs extras, Options options,
                      ffi::Result<ffi::AnyBuffer> y, ffi::RemainingRets rest) {
  Matmul p;
  JAXSPARSE_CHECK(read_matmul(prefix, x, values, meta, extras, *y, options, &p));
  Scratch scratch;
  JAXSPARSE_CHECK(read_scratch(rest, &scratch));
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
          {"jaxsparse_semi_pack", kPack},
          {"jaxsparse_semi_gather", kGather},
          {"jaxsparse_semi_expand", kExpand},
          {"jaxsparse_semi_sparsify", kSparsify},
          {"jaxsparse_semi_transpose", kTranspose}};
}

}  // namespace jaxsparse::semi
