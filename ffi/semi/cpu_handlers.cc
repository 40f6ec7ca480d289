#include "common/isa.h"
#include "common/xla_workers.h"
#include "semi/cpu_kernels.h"
#include "semi/handlers.h"

namespace jaxsparse::semi {
namespace {

ffi::Error run_matmul(ffi::ThreadPool pool, ffi::AnyBuffer x, ffi::AnyBuffer values, ffi::AnyBuffer meta,
                      ffi::RemainingArgs extras, Options options, ffi::Result<ffi::AnyBuffer> y,
                      ffi::Result<ffi::AnyBuffer> scratch) {
  Matmul p;
  JAXSPARSE_CHECK(read_matmul(x, values, meta, extras, *y, options, &p));
  JAXSPARSE_CHECK(check_scratch(*scratch, cpu_scratch_bytes(p.matrices, p.m, p.k, size_of(p.dtype))));
  XlaWorkers workers(pool);
  best_kernels<CpuMatmul>(options.portable).run(p, scratch->untyped_data(), workers);
  return ffi::Error::Success();
}

ffi::Error run_convert(ffi::ThreadPool pool, const Convert& p) {
  XlaWorkers workers(pool);
  best_kernels<CpuConvert>(/*portable=*/false).run(p, workers);
  return ffi::Error::Success();
}

ffi::Error run_two_way(ffi::ThreadPool pool, const TwoWay& p) {
  XlaWorkers workers(pool);
  best_kernels<CpuTwoWay>(/*portable=*/false).run(p, workers);
  return ffi::Error::Success();
}

using Cpu = Conversions<ffi::ThreadPool, run_convert, run_two_way>;

XLA_FFI_DEFINE_HANDLER(kMatmul, run_matmul, matmul_binding<ffi::ThreadPool>().Ret<ffi::AnyBuffer>());
XLA_FFI_DEFINE_HANDLER(kPack, Cpu::pack, (conversion_binding<ffi::ThreadPool, 1, 2>()));
XLA_FFI_DEFINE_HANDLER(kGather, Cpu::gather, (conversion_binding<ffi::ThreadPool, 2, 1>()));
XLA_FFI_DEFINE_HANDLER(kExpand, Cpu::expand, (conversion_binding<ffi::ThreadPool, 2, 1>()));
XLA_FFI_DEFINE_HANDLER(kSparsify, Cpu::sparsify, (conversion_binding<ffi::ThreadPool, 1, 4>()));
XLA_FFI_DEFINE_HANDLER(kTurn, Cpu::turn, (conversion_binding<ffi::ThreadPool, 3, 1>()));

}  // namespace

Handlers cpu_handlers() {
  return {{"jaxsparse_semi_matmul", kMatmul},     {"jaxsparse_semi_pack", kPack},
          {"jaxsparse_semi_gather", kGather},     {"jaxsparse_semi_expand", kExpand},
          {"jaxsparse_semi_sparsify", kSparsify}, {"jaxsparse_semi_turn", kTurn}};
}

}  // namespace jaxsparse::semi
