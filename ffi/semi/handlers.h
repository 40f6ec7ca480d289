// The 2:4 custom calls. Both platforms take the same operands, with any leading dimensions:
//   jaxsparse_semi_matmul(x, values, meta, [scale, [x_scale]], [bias]; options) -> y, and scratch on the CPU
//   jaxsparse_semi_pack(dense) -> values, meta
//   jaxsparse_semi_gather(dense, meta) -> values
//   jaxsparse_semi_expand(values, meta) -> dense
#pragma once

#include "common/xla.h"
#include "semi/layout.h"

namespace jaxsparse::semi {

Handlers cpu_handlers();
Handlers cuda_handlers();

// These check that the buffers agree, and describe them to a kernel.
ffi::Error read_matmul(ffi::AnyBuffer x, ffi::AnyBuffer values, ffi::AnyBuffer meta,
                       ffi::RemainingArgs extras, ffi::AnyBuffer y, Options options, Matmul* p);
ffi::Error read_convert(Conversion conversion, ffi::AnyBuffer dense, ffi::AnyBuffer values,
                        ffi::AnyBuffer meta, Convert* p);

// The signatures of the three conversions, around one function that runs any of them in a platform's context.
template <typename Context, ffi::Error (*Run)(Context, const Convert&)>
struct Conversions {
  using In = ffi::AnyBuffer;
  using Out = ffi::Result<ffi::AnyBuffer>;

  static ffi::Error pack(Context context, In dense, Out values, Out meta) {
    return run(context, Conversion::kPack, dense, *values, *meta);
  }

  static ffi::Error gather(Context context, In dense, In meta, Out values) {
    return run(context, Conversion::kGather, dense, *values, meta);
  }

  static ffi::Error expand(Context context, In values, In meta, Out dense) {
    return run(context, Conversion::kExpand, *dense, values, meta);
  }

 private:
  static ffi::Error run(Context context, Conversion conversion, In dense, In values, In meta) {
    Convert p;
    const ffi::Error error = read_convert(conversion, dense, values, meta, &p);
    return error.failure() ? error : Run(context, p);
  }
};

template <typename Context>
auto matmul_binding() {
  using Buffer = ffi::AnyBuffer;
  return ffi::Ffi::Bind()
      .Ctx<Context>()
      .template Arg<Buffer>()
      .template Arg<Buffer>()
      .template Arg<Buffer>()
      .RemainingArgs()
      .template Attr<Options>("options")
      .template Ret<Buffer>();
}

template <typename Context>
auto pack_binding() {
  using Buffer = ffi::AnyBuffer;
  return ffi::Ffi::Bind().Ctx<Context>().template Arg<Buffer>().template Ret<Buffer>().template Ret<Buffer>();
}

// For gather and expand.
template <typename Context>
auto move_binding() {
  using Buffer = ffi::AnyBuffer;
  return ffi::Ffi::Bind().Ctx<Context>().template Arg<Buffer>().template Arg<Buffer>().template Ret<Buffer>();
}

}  // namespace jaxsparse::semi
