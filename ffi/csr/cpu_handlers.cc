#include "common/isa.h"
#include "common/nan_fill.h"
#include "common/xla_workers.h"
#include "csr/cpu_kernels.h"
#include "csr/handlers.h"

namespace jaxsparse::csr {
namespace {

// Each matrix has `count` results, which become NaN if its pattern is broken.
template <typename Kernels, typename Kernel, typename Work>
ffi::Error run_on(ffi::ThreadPool pool, Kernel Kernels::* kernel, const Work& p, Choice choice, In scratch,
                  int64_t needed, int64_t count) {
  JAXSPARSE_CHECK(check_scratch(scratch, needed));
  XlaWorkers workers(pool);
  (best_kernels<Kernels>(choice.portable).*kernel)(p, scratch.untyped_data(), workers);
  for (int matrix = 0; matrix < p.matrices; ++matrix) {
    const Rows rows = p.pattern(matrix);
    const int32_t* const indices = std::is_same_v<Work, Softmax> ? nullptr : rows.indices;
    if (is_broken_list(rows.indptr, indices, rows.rows, rows.nse, rows.columns))
      fill_nan(p.result, size_of(p.result_dtype), matrix * count, count);
  }
  return ffi::Error::Success();
}

struct Cpu {
  static ffi::Error run(ffi::ThreadPool pool, const Spmm& p, Choice choice, In scratch) {
    const int64_t count = int64_t{p.first.rows} * p.m;
    if (p.winners) return run_on(pool, &CpuExtremes::spmm, p, choice, scratch, 0, count);
    return run_on(pool, &CpuSpmm::run, p, choice, scratch, cpu_scratch_bytes(p), count);
  }

  static ffi::Error run(ffi::ThreadPool pool, const Sddmm& p, Choice choice, In scratch) {
    if (p.planes > 1) return ffi::Error::InvalidArgument("jaxsparse: a CPU samples a product in one plane");
    if (p.winners) return run_on(pool, &CpuExtremes::sddmm, p, choice, scratch, 0, p.first.nse);
    return run_on(pool, &CpuSddmm::run, p, choice, scratch, cpu_scratch_bytes(p), p.first.nse);
  }

  static ffi::Error run(ffi::ThreadPool pool, const Softmax& p, Choice choice, In scratch) {
    return run_on(pool, &CpuSoftmax::run, p, choice, scratch, scratch_bytes(p, kCpuPathTile), p.first.nse);
  }
};

ffi::Error sort(ffi::ThreadPool pool, In rows, In columns, Out order, Out indptr) {
  JAXSPARSE_CHECK(check_sort(rows, columns, *order, *indptr));
  XlaWorkers workers(pool);
  for (int64_t matrix = 0; matrix < last_dimension(rows, 1); ++matrix) {
    const auto own = [&](In buffer) {
      return buffer.typed_data<int32_t>() + matrix * last_dimension(buffer);
    };
    sort_entries(own(rows), own(columns), last_dimension(rows), last_dimension(*indptr) - 1, own(*order),
                 own(*indptr), workers);
  }
  return ffi::Error::Success();
}

using Own = Calls<ffi::ThreadPool, ffi::ThreadPool, Cpu>;

auto sort_binding() { return operands<ffi::ThreadPool, 2>().Ret<In>().Ret<In>(); }

XLA_FFI_DEFINE_HANDLER(kSpmm, Own::spmm, Own::spmm_binding());
XLA_FFI_DEFINE_HANDLER(kSddmm, Own::sddmm, Own::binding<4>());
XLA_FFI_DEFINE_HANDLER(kExtremes, Own::extremes, Own::extremes_binding());
XLA_FFI_DEFINE_HANDLER(kWinnersSpmm, Own::winners_spmm, Own::binding<6>());
XLA_FFI_DEFINE_HANDLER(kWinnersSddmm, Own::winners_sddmm, Own::binding<5>());
XLA_FFI_DEFINE_HANDLER(kSoftmax, Own::softmax, Own::softmax_binding());
XLA_FFI_DEFINE_HANDLER(kSort, sort, sort_binding());

}  // namespace

Handlers cpu_handlers() {
  return {{"jaxsparse_csr_spmm", kSpmm},
          {"jaxsparse_csr_sddmm", kSddmm},
          {"jaxsparse_csr_extremes", kExtremes},
          {"jaxsparse_csr_winners_spmm", kWinnersSpmm},
          {"jaxsparse_csr_winners_sddmm", kWinnersSddmm},
          {"jaxsparse_csr_softmax", kSoftmax},
          {"jaxsparse_csr_sort", kSort}};
}

}  // namespace jaxsparse::csr
