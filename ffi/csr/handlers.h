// The CSR custom calls. A pattern is indptr[patterns, rows + 1] and indices[patterns, nse], and
// consecutive matrices may share one; layout.h has the other shapes. On both platforms:
//   jaxsparse_csr_spmm(x, values, indptr, indices; plan, relu) -> y, scratch
//   jaxsparse_csr_sddmm(a, b, indptr, indices; plan) -> values, scratch
//   jaxsparse_csr_softmax(values, indptr; plan, totals) -> values, scratch
//   jaxsparse_csr_extremes(x, values, indptr, indices; plan, smallest) -> y, scratch, winners
//   jaxsparse_csr_winners_spmm(x, values, indptr, indices, order, winners; plan) -> y, scratch
//   jaxsparse_csr_winners_sddmm(a, b, indptr, indices, winners; plan) -> values, scratch
// On a GPU:
//   jaxsparse_csr_expand(values, indptr, indices) -> dense
//   jaxsparse_csr_pick(dense, indptr, indices) -> values
// On a CPU:
//   jaxsparse_csr_sort(rows[matrices, nse], columns[matrices, nse]) -> order, indptr
#pragma once

#include "common/xla.h"
#include "csr/layout.h"

namespace jaxsparse::csr {

struct Choice {
  int32_t lanes, items_per_thread, subwarp;  // on a GPU: see Plan
  bool portable;                             // on a CPU
};

}  // namespace jaxsparse::csr

XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(jaxsparse::csr::Choice, StructMember<int32_t>("lanes"),
                                      StructMember<int32_t>("items_per_thread"),
                                      StructMember<int32_t>("subwarp"), StructMember<bool>("portable"));

namespace jaxsparse::csr {

Handlers cpu_handlers();
Handlers cuda_handlers();

using In = ffi::AnyBuffer;
using Out = ffi::Result<ffi::AnyBuffer>;

// These check that the buffers agree, and describe them to a kernel.
ffi::Error read_spmm(In x, In values, In indptr, In indices, In y, bool relu, Spmm* p);
ffi::Error read_sddmm(In a, In b, In indptr, In indices, In values, Sddmm* p);
ffi::Error read_softmax(In values, In indptr, In result, bool totals, Softmax* p);
ffi::Error read_conversion(In values, In dense, In indptr, In indices, bool expands, Conversion* p);
ffi::Error check_numbers(In numbers, In like, const Job& p);
ffi::Error check_sort(In rows, In columns, In order, In indptr);

// The signatures that both platforms have, around Platform::run(context, job, choice, scratch).
template <typename Context, typename Value, typename Platform>
struct Calls {
  static ffi::Error spmm(Value context, In x, In values, In indptr, In indices, Choice choice, Out y,
                         Out scratch, bool relu) {
    Spmm p;
    JAXSPARSE_CHECK(read_spmm(x, values, indptr, indices, *y, relu, &p));
    return Platform::run(context, p, choice, *scratch);
  }

  static ffi::Error sddmm(Value context, In a, In b, In indptr, In indices, Choice choice, Out values,
                          Out scratch) {
    Sddmm p;
    JAXSPARSE_CHECK(read_sddmm(a, b, indptr, indices, *values, &p));
    return Platform::run(context, p, choice, *scratch);
  }

  static ffi::Error softmax(Value context, In values, In indptr, Choice choice, Out result, Out scratch,
                            bool totals) {
    Softmax p;
    JAXSPARSE_CHECK(read_softmax(values, indptr, *result, totals, &p));
    return Platform::run(context, p, choice, *scratch);
  }

  static ffi::Error extremes(Value context, In x, In values, In indptr, In indices, Choice choice, Out y,
                             Out scratch, Out winners, bool smallest) {
    Spmm p;
    JAXSPARSE_CHECK(read_spmm(x, values, indptr, indices, *y, false, &p));
    JAXSPARSE_CHECK(check_numbers(*winners, *y, p));
    p.reduce = smallest ? Reduce::kMin : Reduce::kMax, p.winners = winners->typed_data<int32_t>();
    return Platform::run(context, p, choice, *scratch);
  }

  static ffi::Error winners_spmm(Value context, In x, In values, In indptr, In indices, In order, In winners,
                                 Choice choice, Out y, Out scratch) {
    Spmm p;
    JAXSPARSE_CHECK(read_spmm(x, values, indptr, indices, *y, false, &p));
    JAXSPARSE_CHECK(check_numbers(order, indices, p));
    JAXSPARSE_CHECK(check_numbers(winners, x, p));
    p.reduce = Reduce::kWinners, p.winners = winners.typed_data<int32_t>(),
    p.order = order.typed_data<int32_t>();
    return Platform::run(context, p, choice, *scratch);
  }

  static ffi::Error winners_sddmm(Value context, In a, In b, In indptr, In indices, In winners, Choice choice,
                                  Out values, Out scratch) {
    Sddmm p;
    JAXSPARSE_CHECK(read_sddmm(a, b, indptr, indices, *values, &p));
    JAXSPARSE_CHECK(check_numbers(winners, a, p));
    p.winners = winners.typed_data<int32_t>();
    return Platform::run(context, p, choice, *scratch);
  }

  template <int Operands>
  static auto binding() {
    return operands<Context, Operands>().template Attr<Choice>("plan").template Ret<In>().template Ret<In>();
  }

  static auto spmm_binding() { return binding<4>().template Attr<bool>("relu"); }
  static auto extremes_binding() { return binding<4>().template Ret<In>().template Attr<bool>("smallest"); }
  static auto softmax_binding() { return binding<2>().template Attr<bool>("totals"); }
};

}  // namespace jaxsparse::csr
