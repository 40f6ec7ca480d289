#include "common/isa.h"
#include "common/nan_fill.h"
#include "common/ragged_cpu.h"
#include "common/xla_workers.h"
#include "semi/cpu_kernels.h"
#include "semi/handlers.h"

namespace jaxsparse::semi {
namespace {

// Makes NaN of the first `rows` rows of each broken column, in a result [matrices, height, n].
void fill_broken_columns(const Shape& p, const uint16_t* meta, void* result, int element_size, int height,
                         int rows) {
  for (int matrix = 0; matrix < p.matrices; ++matrix) {
    const uint16_t *first = meta + p.sample_offset(matrix, 0), *middle = meta + p.sample_offset(matrix, 1);
    const auto broken = [&](int column) {
      const bool starts_valid = is_valid(first[column]), goes_on_valid = is_valid(middle[column]);
      return !(starts_valid & goes_on_valid);  // with no branch, so that the count is vectorised
    };
    int count = 0;
    for (int column = 0; column < p.n; ++column) count += broken(column);
    for (int row = 0; count && row < rows; ++row) {
      for (int column = 0; column < p.n; ++column) {
        if (broken(column))
          fill_nan(result, element_size, (int64_t{matrix} * height + row) * p.n + column, 1);
      }
    }
  }
}

void multiply(Matmul p, bool portable, void* scratch, Workers& workers) {
  const int first = p.stored(0);  // here the index can be read at once, so the kernels see a plain matrix
  p.values = static_cast<const char*>(p.values) +
             p.values_offset(first, bits_of(p.values_dtype)) * size_of(p.values_dtype);
  p.meta += p.meta_offset(first);
  if (p.groups.scales) p.groups.scales = p.groups.row(first, 0, p.n);
  best_kernels<CpuMatmul>(portable).run(p, scratch, workers);
  if (p.out.dtype != DType::kI32) fill_broken_columns(p, p.meta, p.out.y, size_of(p.out.dtype), p.m, p.m);
}

ffi::Error run_matmul(ffi::ThreadPool pool, const Extras& extras, ffi::AnyBuffer x, ffi::AnyBuffer values,
                      ffi::AnyBuffer meta, ffi::RemainingArgs rest, Options options,
                      ffi::Result<ffi::AnyBuffer> y, ffi::Result<ffi::AnyBuffer> scratch) {
  Matmul p;
  JAXSPARSE_CHECK(read_matmul(extras, x, values, meta, rest, *y, options, &p));
  JAXSPARSE_CHECK(check_scratch(*scratch, cpu_scratch_bytes(p.planes(), p.m, p.k, size_of(p.dtype))));
  XlaWorkers workers(pool);
  const auto run = [&](const Matmul& job) {
    multiply(job, options.portable, scratch->untyped_data(), workers);
  };
  p.ragged.sizes ? for_each_group(p, run) : run(p);
  return ffi::Error::Success();
}

ffi::Error run_ragged(ffi::ThreadPool pool, ffi::AnyBuffer x, ffi::AnyBuffer values, ffi::AnyBuffer meta,
                      ffi::AnyBuffer sizes, ffi::RemainingArgs rest, Options options, RaggedOptions ragged,
                      ffi::Result<ffi::AnyBuffer> y, ffi::Result<ffi::AnyBuffer> scratch) {
  Extras extras;
  JAXSPARSE_CHECK(extras.read_ragged(sizes, rest, ragged));
  return run_matmul(pool, extras, x, values, meta, rest, options, y, scratch);
}

ffi::Error run_convert(ffi::ThreadPool pool, const Convert& p) {
  XlaWorkers workers(pool);
  best_kernels<CpuConvert>(/*portable=*/false).run(p, workers);
  if (p.conversion == Conversion::kExpand) fill_broken_columns(p, p.meta, p.dense, p.element_size, p.k, p.k);
  if (p.conversion == Conversion::kGather)
    fill_broken_columns(p, p.meta, p.values, p.element_size, 8 * p.words(), p.live_rows());
  return ffi::Error::Success();
}

ffi::Error run_transposable(ffi::ThreadPool pool, const Transposable& p) {
  XlaWorkers workers(pool);
  best_kernels<CpuTransposable>(/*portable=*/false).run(p, workers);
  return ffi::Error::Success();
}

using Cpu = Conversions<ffi::ThreadPool, run_convert, run_transposable>;

XLA_FFI_DEFINE_HANDLER(kMatmul, Products<run_matmul>::whole,
                       (matmul_binding<ffi::ThreadPool, false, false>().Ret<ffi::AnyBuffer>()));
XLA_FFI_DEFINE_HANDLER(kLayerMatmul, Products<run_matmul>::layer,
                       (matmul_binding<ffi::ThreadPool, true, false>().Ret<ffi::AnyBuffer>()));
XLA_FFI_DEFINE_HANDLER(kGroupMatmul, Products<run_matmul>::groups,
                       (matmul_binding<ffi::ThreadPool, false, true>().Ret<ffi::AnyBuffer>()));
XLA_FFI_DEFINE_HANDLER(kLayerGroupMatmul, Products<run_matmul>::layer_groups,
                       (matmul_binding<ffi::ThreadPool, true, true>().Ret<ffi::AnyBuffer>()));
XLA_FFI_DEFINE_HANDLER(kRagged, run_ragged, (ragged_binding<ffi::ThreadPool, 2>()));
XLA_FFI_DEFINE_HANDLER(kPack, Cpu::pack, (conversion_binding<ffi::ThreadPool, 1, 2>()));
XLA_FFI_DEFINE_HANDLER(kGather, Cpu::gather, (conversion_binding<ffi::ThreadPool, 2, 1>()));
XLA_FFI_DEFINE_HANDLER(kExpand, Cpu::expand, (conversion_binding<ffi::ThreadPool, 2, 1>()));
XLA_FFI_DEFINE_HANDLER(kSparsify, Cpu::sparsify, (conversion_binding<ffi::ThreadPool, 1, 4>()));
XLA_FFI_DEFINE_HANDLER(kTranspose, Cpu::transpose, (conversion_binding<ffi::ThreadPool, 3, 1>()));

}  // namespace

Handlers cpu_handlers() {
  return {{"jaxsparse_semi_matmul", kMatmul},
          {"jaxsparse_semi_layer_matmul", kLayerMatmul},
          {"jaxsparse_semi_group_matmul", kGroupMatmul},
          {"jaxsparse_semi_layer_group_matmul", kLayerGroupMatmul},
          {"jaxsparse_semi_ragged", kRagged},
          {"jaxsparse_semi_pack", kPack},
          {"jaxsparse_semi_gather", kGather},
          {"jaxsparse_semi_expand", kExpand},
          {"jaxsparse_semi_sparsify", kSparsify},
          {"jaxsparse_semi_transpose", kTranspose}};
}

}  // namespace jaxsparse::semi
