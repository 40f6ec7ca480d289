// The 2:4 custom calls. Both platforms take the same operands, with any leading dimensions:
//   jaxsparse_semi_matmul(x, values, meta, [scale, [x_scale]], [bias]; options) -> y, [scratch]
//   jaxsparse_semi_layer_matmul(layer, x, ...), the same with one matrix of a stack, read in place
//   jaxsparse_semi_group_matmul(group_scales, x, ...; group_size), where uint8 values hold 4-bit codes
//   jaxsparse_semi_layer_group_matmul(layer, group_scales, x, ...; group_size)
//   jaxsparse_semi_ragged(x, values, meta, sizes, [start], [layer], [group_scales], [scale]; options, ragged)
//   -> y, scratch jaxsparse_semi_pack(dense) -> values, meta jaxsparse_semi_gather(dense, meta) -> values
//   jaxsparse_semi_expand(values, meta) -> dense
//   jaxsparse_semi_sparsify(dense) -> values, meta, values_t, meta_t
//   jaxsparse_semi_transpose(values, meta, meta_t) -> values_t
// Hopper also has the other two ragged products, with the same attributes:
//   jaxsparse_semi_ragged_transposed(x, values, meta, sizes, [start]) -> y, scratch
//   jaxsparse_semi_ragged_sampled(x, b, meta, sizes, [start]) -> values, scratch
// The CPU needs the scratch. A GPU chooses among the plans that fit in what it is given.
#pragma once

#include "common/xla_ragged.h"
#include "semi/transposable.h"

namespace jaxsparse::semi {

Handlers cpu_handlers();
Handlers cuda_handlers();

// These check that the buffers agree, and describe them to a kernel.
ffi::Error read_matmul(const Extras& extras, ffi::AnyBuffer x, ffi::AnyBuffer values, ffi::AnyBuffer meta,
                       ffi::RemainingArgs rest, ffi::AnyBuffer y, Options options, Matmul* p);
ffi::Error read_convert(Conversion conversion, ffi::AnyBuffer dense, ffi::AnyBuffer values,
                        ffi::AnyBuffer meta, Convert* p);
ffi::Error read_transposable(std::optional<ffi::AnyBuffer> dense, ffi::AnyBuffer values, ffi::AnyBuffer meta,
                             ffi::AnyBuffer values_t, ffi::AnyBuffer meta_t, Transposable* p);

// The signatures of the conversions, around the two functions that run them in a platform's context.
template <typename Context, ffi::Error (*Run)(Context, const Convert&),
          ffi::Error (*RunTransposable)(Context, const Transposable&)>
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

  static ffi::Error sparsify(Context context, In dense, Out values, Out meta, Out values_t, Out meta_t) {
    Transposable p;
    JAXSPARSE_CHECK(read_transposable(dense, *values, *meta, *values_t, *meta_t, &p));
    return RunTransposable(context, p);
  }

  static ffi::Error transpose(Context context, In values, In meta, In meta_t, Out values_t) {
    Transposable p;
    JAXSPARSE_CHECK(read_transposable(std::nullopt, values, meta, *values_t, meta_t, &p));
    return RunTransposable(context, p);
  }

 private:
  static ffi::Error run(Context context, Conversion conversion, In dense, In values, In meta) {
    Convert p;
    const ffi::Error error = read_convert(conversion, dense, values, meta, &p);
    return error.failure() ? error : Run(context, p);
  }
};

// The handlers of the product's four forms, around the function that runs them.
template <auto Run>
struct Products;

template <typename Context, typename... Rest, ffi::Error (*Run)(Context, const Extras&, Rest...)>
struct Products<Run> {
  using In = ffi::AnyBuffer;

  static ffi::Error whole(Context context, Rest... rest) { return Run(context, {}, rest...); }
  static ffi::Error layer(Context context, In index, Rest... rest) { return Run(context, {index}, rest...); }

  static ffi::Error groups(Context context, int32_t size, In scales, Rest... rest) {
    return Run(context, {std::nullopt, scales, size}, rest...);
  }

  static ffi::Error layer_groups(Context context, In index, int32_t size, In scales, Rest... rest) {
    return Run(context, {index, scales, size}, rest...);
  }
};

template <typename Context, bool Layer, bool Grouped>
auto matmul_binding() {
  const auto rest = [](auto prefix) {
    using In = ffi::AnyBuffer;
    return std::move(prefix)
        .template Arg<In>()
        .template Arg<In>()
        .template Arg<In>()
        .RemainingArgs()
        .template Attr<Options>("options")
        .template Ret<In>();
  };
  if constexpr (Grouped) {
    return rest(
        operands<Context, Layer>().template Attr<int32_t>("group_size").template Arg<ffi::AnyBuffer>());
  } else {
    return rest(operands<Context, Layer>());
  }
}

template <typename Context, int Operands, int Results>
auto conversion_binding() {
  if constexpr (Results == 0) {
    return operands<Context, Operands>();
  } else {
    return conversion_binding<Context, Operands, Results - 1>().template Ret<ffi::AnyBuffer>();
  }
}

}  // namespace jaxsparse::semi
