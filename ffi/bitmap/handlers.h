// The bitmap custom calls. Both platforms take the same operands, with any leading dimensions:
//   jaxsparse_bitmap_matmul(x, values, bits, offsets, [layer], [scale, [x_scale]], [bias];
//                           options, transposed, layered) -> y, and scratch on the CPU
//   jaxsparse_bitmap_ragged(x, values, bits, offsets, sizes, [start], [layer], [scale]; options, ragged) ->
//   y, scratch jaxsparse_bitmap_expand(values, bits, offsets) -> dense jaxsparse_bitmap_gather(dense, bits,
//   offsets) -> values
// A layered product reads one matrix of a stack in place.
#pragma once

#include "bitmap/layout.h"
#include "common/xla_ragged.h"

namespace jaxsparse::bitmap {

Handlers cpu_handlers();
Handlers cuda_handlers();

// The operands and attributes of a product.
struct MatmulCall {
  ffi::AnyBuffer x, values, bits, offsets;
  ffi::RemainingArgs rest;
  Options options;
  ffi::AnyBuffer y;
  bool transposed = false;
  Extras extras;

  ffi::Error read_layer(bool layered) {
    if (!layered) return ffi::Error::Success();
    const auto layer = rest.get<ffi::AnyBuffer>(extras.skipped++);
    if (layer.has_error()) return layer.error();
    extras.layer = *layer;
    return ffi::Error::Success();
  }
};

// These check that the buffers agree, and describe them to a kernel.
ffi::Error read_matmul(const MatmulCall& call, Matmul* p);
ffi::Error read_convert(bool expands, ffi::AnyBuffer dense, ffi::AnyBuffer values, ffi::AnyBuffer bits,
                        ffi::AnyBuffer offsets, Convert* p);

template <typename Context>
auto matmul_binding() {
  return operands<Context, 4>()
      .RemainingArgs()
      .template Attr<Options>("options")
      .template Attr<bool>("transposed")
      .template Attr<bool>("layered")
      .template Ret<ffi::AnyBuffer>();
}

// The handler of either conversion, around the function that runs both in a platform's context.
template <bool Expands, typename Context, ffi::Error (*Run)(Context, const Convert&)>
ffi::Error handle_convert(Context context, ffi::AnyBuffer from, ffi::AnyBuffer bits, ffi::AnyBuffer offsets,
                          ffi::Result<ffi::AnyBuffer> to) {
  Convert p;
  JAXSPARSE_CHECK(read_convert(Expands, Expands ? *to : from, Expands ? from : *to, bits, offsets, &p));
  return Run(context, p);
}

}  // namespace jaxsparse::bitmap
