#include "common/xla_cuda.h"
#include "csr/cuda_kernels.h"
#include "csr/handlers.h"

namespace jaxsparse::csr {
namespace {

ffi::Error check_plan(Plan plan, bool one_lane) {
  if (plan.valid(one_lane)) return ffi::Error::Success();
  return ffi::Error::InvalidArgument("jaxsparse: this kernel has no plan of " + std::to_string(plan.lanes) +
                                     " lanes with " + std::to_string(plan.items_per_thread) +
                                     " items each in subwarps of " + std::to_string(plan.subwarp));
}

// Runs a kernel that has a fixup pass, and so needs scratch.
template <typename Work, typename Kernel>
ffi::Error run_on(cudaStream_t stream, Kernel kernel, const Work& p, Plan plan, bool one_lane, In scratch) {
  JAXSPARSE_CHECK(check_plan(plan, one_lane));
  JAXSPARSE_CHECK(check_scratch(scratch, plan.subwarp ? 0 : scratch_bytes(p, plan.path_tile())));
  Device device;
  JAXSPARSE_CHECK(to_error(current_device(&device)));
  return to_error(kernel(p, plan, device, scratch.untyped_data(), stream));
}

struct Cuda {
  static ffi::Error run(cudaStream_t stream, const Spmm& p, Choice choice, In scratch) {
    const Plan plan = {choice.lanes, choice.items_per_thread, p.winners ? 0 : choice.subwarp};
    return run_on(stream, spmm, p, plan, p.m == 1, scratch);
  }

  static ffi::Error run(cudaStream_t stream, const Sddmm& p, Choice choice, In) {
    JAXSPARSE_CHECK(check_plan({choice.lanes, choice.items_per_thread}, false));
    return to_error(sddmm(p, {choice.lanes, choice.items_per_thread}, stream));
  }

  static ffi::Error run(cudaStream_t stream, const Softmax& p, Choice choice, In scratch) {
    return run_on(stream, softmax, p, {choice.lanes, choice.items_per_thread}, true, scratch);
  }
};

template <bool Expands>
ffi::Error convert(cudaStream_t stream, In source, In indptr, In indices, Out result) {
  Conversion p;
  JAXSPARSE_CHECK(
      read_conversion(Expands ? source : *result, Expands ? *result : source, indptr, indices, Expands, &p));
  return to_error(Expands ? expand(p, stream) : pick(p, stream));
}

using Own = Calls<Stream, cudaStream_t, Cuda>;

auto conversion_binding() { return operands<Stream, 3>().Ret<In>(); }

XLA_FFI_DEFINE_HANDLER(kSpmm, Own::spmm, Own::spmm_binding(), {kRecordable});
XLA_FFI_DEFINE_HANDLER(kSddmm, Own::sddmm, Own::binding<4>(), {kRecordable});
XLA_FFI_DEFINE_HANDLER(kExtremes, Own::extremes, Own::extremes_binding(), {kRecordable});
XLA_FFI_DEFINE_HANDLER(kWinnersSpmm, Own::winners_spmm, Own::binding<6>(), {kRecordable});
XLA_FFI_DEFINE_HANDLER(kWinnersSddmm, Own::winners_sddmm, Own::binding<5>(), {kRecordable});
XLA_FFI_DEFINE_HANDLER(kSoftmax, Own::softmax, Own::softmax_binding(), {kRecordable});
XLA_FFI_DEFINE_HANDLER(kExpand, convert<true>, conversion_binding(), {kRecordable});
XLA_FFI_DEFINE_HANDLER(kPick, convert<false>, conversion_binding(), {kRecordable});

}  // namespace

Handlers cuda_handlers() {
  return {{"jaxsparse_csr_spmm", kSpmm},
          {"jaxsparse_csr_sddmm", kSddmm},
          {"jaxsparse_csr_extremes", kExtremes},
          {"jaxsparse_csr_winners_spmm", kWinnersSpmm},
          {"jaxsparse_csr_winners_sddmm", kWinnersSddmm},
          {"jaxsparse_csr_softmax", kSoftmax},
          {"jaxsparse_csr_expand", kExpand},
          {"jaxsparse_csr_pick", kPick}};
}

}  // namespace jaxsparse::csr
