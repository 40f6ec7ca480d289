// The block custom calls. Both platforms take the same operands, with any leading dimensions:
//   jaxsparse_block_matmul(x, values, indptr, indices, order, [scale, [x_scale]], [bias]; options, axes)
//       -> y, scratch
//   jaxsparse_block_sampled(a, b, indptr, indices, order; portable, axes) -> values, scratch
// The index operands list the blocks by column if axes.by_column, else by row, and `order` is then unused.
#pragma once

#include "block/layout.h"
#include "common/xla.h"

namespace jaxsparse::block {

struct Axes {
  bool by_column;
  bool k_last;                                 // of matmul: see Matmul
  bool first_tokens_last, second_tokens_last;  // of x and y, or of a and b
};

}  // namespace jaxsparse::block

XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(jaxsparse::block::Axes, StructMember<bool>("by_column"),
                                      StructMember<bool>("k_last"), StructMember<bool>("first_tokens_last"),
                                      StructMember<bool>("second_tokens_last"));

namespace jaxsparse::block {

Handlers cpu_handlers();
Handlers cuda_handlers();

struct Index {
  ffi::AnyBuffer indptr, indices, order;
};

// These check that the buffers agree, and describe them to a kernel.
ffi::Error read_matmul(ffi::AnyBuffer x, ffi::AnyBuffer values, const Index& index, ffi::RemainingArgs extras,
                       ffi::AnyBuffer y, Options options, Axes axes, Matmul* p);
ffi::Error read_sampled(ffi::AnyBuffer a, ffi::AnyBuffer b, const Index& index, ffi::AnyBuffer values,
                        Axes axes, Sampled* p);

// The two signatures, around a platform's functions that run the jobs.
template <typename Context, typename Platform>
struct Products {
  using In = ffi::AnyBuffer;
  using Out = ffi::Result<ffi::AnyBuffer>;

  template <typename Value>
  static ffi::Error matmul(Value context, In x, In values, In indptr, In indices, In order,
                           ffi::RemainingArgs extras, Options options, Axes axes, Out y, Out scratch) {
    Matmul p;
    JAXSPARSE_CHECK(read_matmul(x, values, {indptr, indices, order}, extras, *y, options, axes, &p));
    return Platform::run(context, p, options.portable, *scratch);
  }

  template <typename Value>
  static ffi::Error sampled(Value context, In a, In b, In indptr, In indices, In order, bool portable,
                            Axes axes, Out values, Out scratch) {
    Sampled p;
    JAXSPARSE_CHECK(read_sampled(a, b, {indptr, indices, order}, *values, axes, &p));
    return Platform::run(context, p, portable, *scratch);
  }

  static auto matmul_binding() {
    return results(operands().RemainingArgs().template Attr<Options>("options"));
  }
  static auto sampled_binding() { return results(operands().template Attr<bool>("portable")); }

 private:
  static auto operands() {
    return ffi::Ffi::Bind()
        .Ctx<Context>()
        .template Arg<In>()
        .template Arg<In>()
        .template Arg<In>()
        .template Arg<In>()
        .template Arg<In>();
  }

  template <typename Binding>
  static auto results(Binding binding) {
    return std::move(binding).template Attr<Axes>("axes").template Ret<In>().template Ret<In>();
  }
};

}  // namespace jaxsparse::block
