// Reading XLA's buffers in handlers. Python checks shapes while tracing, but a custom call can be written by
// hand or restored from an export, so handlers trust nothing.
#pragma once

#include <initializer_list>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "common/types.h"
#include "xla/ffi/api/ffi.h"

#define JAXSPARSE_CHECK(call)                                            \
  do {                                                                   \
    if (::xla::ffi::Error error = (call); error.failure()) return error; \
  } while (false)

namespace jaxsparse {

namespace ffi = xla::ffi;

// Handlers by the name of their custom-call target.
using Handlers = std::vector<std::pair<const char*, XLA_FFI_Handler*>>;

// A binding's first part: its context, and this many operands.
template <typename Context, int Operands>
auto operands() {
  if constexpr (Operands == 0) {
    return ffi::Ffi::Bind().Ctx<Context>();
  } else {
    return operands<Context, Operands - 1>().template Arg<ffi::AnyBuffer>();
  }
}

inline std::optional<DType> dtype_of(const ffi::AnyBuffer& buffer) {
  switch (buffer.element_type()) {
    case ffi::BF16:
      return DType::kBF16;
    case ffi::F16:
      return DType::kF16;
    case ffi::F32:
      return DType::kF32;
    case ffi::F64:
      return DType::kF64;
    case ffi::S8:
      return DType::kI8;
    case ffi::F8E4M3FN:
      return DType::kF8;
    case ffi::S32:
      return DType::kI32;
    default:
      return std::nullopt;
  }
}

inline int64_t last_dimension(const ffi::AnyBuffer& buffer, size_t from_end = 0) {
  const auto dimensions = buffer.dimensions();
  return from_end < dimensions.size() ? dimensions[dimensions.size() - 1 - from_end] : 0;
}

// An error that states the broken rule and shows the buffers.
inline ffi::Error invalid(const std::string& rule,
                          std::initializer_list<std::pair<const char*, ffi::AnyBuffer>> buffers) {
  std::string message = "jaxsparse: " + rule + "; got";
  for (const auto& [name, buffer] : buffers) {
    message += std::string(" ") + name + "[";
    for (const int64_t size : buffer.dimensions())
      message += (message.back() == '[' ? "" : ",") + std::to_string(size);
    message += "]";
  }
  return ffi::Error::InvalidArgument(message);
}

// Reads the dtypes of a product's operands. With `nibbles`, each byte of the values holds two.
inline ffi::Error read_dtypes(const ffi::AnyBuffer& x, const ffi::AnyBuffer& values, DType* dtype,
                              DType* values_dtype, bool nibbles = false) {
  const auto of_x = dtype_of(x), of_values = nibbles ? DType::kI4 : dtype_of(values);
  if (!of_x || !of_values || of_x == DType::kI32 ||
      (of_x != of_values && (size_of(*of_values) > 1 || size_of(*of_x) == 1 || of_x == DType::kF64))) {
    return invalid(
        "the operands must have one dtype (a float, int8 or float8_e4m3fn), or 8-bit values must meet "
        "bfloat16, float16 or float32",
        {{"x", x}, {"values", values}});
  }
  *dtype = *of_x, *values_dtype = *of_values;
  return ffi::Error::Success();
}

// Whether kernels write a product of `dtype` operands in the dtype of this buffer.
inline bool suits(DType dtype, const ffi::AnyBuffer& result) {
  const auto found = dtype_of(result);
  if (found == acc_dtype(dtype)) return true;
  if (size_of(dtype) > 1) return found == dtype;
  return found == DType::kBF16 || found == DType::kF16 || found == DType::kF32;
}

// The attributes of every product's handler.
struct Options {
  int32_t activation;
  int32_t scales;  // how many of scale and x_scale precede the optional bias among the last operands
  bool portable;
};

// Reads the result and the epilogue of a product with `p`'s sizes and dtypes. The first `skipped` of `rest`
// are other operands.
template <typename Product>
ffi::Error read_output(const ffi::AnyBuffer& y, const ffi::RemainingArgs& rest, const Options& options,
                       Product* p, int skipped = 0) {
  if (!suits(p->dtype, y))
    return invalid("the result must have the dtype of x or of its sums, or a float for 8-bit x", {{"y", y}});
  const bool integer = dtype_of(y) == DType::kI32;
  if (options.activation < 0 || options.activation > (integer ? 0 : int(Activation::kSilu)))
    return invalid("unknown activation " + std::to_string(options.activation) + " for this result",
                   {{"y", y}});
  const int64_t scales = options.scales, extras = int64_t(rest.size()) - skipped;
  const bool scalable = size_of(p->values_dtype) == 1 || size_of(p->dtype) == 2;
  if (scales < 0 || scales > (scalable && !integer ? 2 : 0) || extras < scales || extras > scales + 1)
    return invalid("expected at most one bias, after scales that suit the dtypes", {{"y", y}});
  Output& out =
      p->out = {y.untyped_data(), nullptr, *dtype_of(y), *dtype_of(y), Activation(options.activation)};
  for (int i = 0; i < extras; ++i) {
    const auto extra = rest.get<ffi::AnyBuffer>(skipped + i);
    if (extra.has_error()) return extra.error();
    const int64_t count = extra->element_count();
    if (i < scales) {
      if (dtype_of(*extra) != DType::kF32 ||
          count != (i == 0 ? int64_t{p->matrices} * p->n : int64_t(y.element_count()) / p->n))
        return invalid("scales must be float32, one per feature or token of each matrix",
                       {{"scale", *extra}, {"y", y}});
      (i == 0 ? out.scale : out.x_scale) = static_cast<const float*>(extra->untyped_data());
    } else {
      if (!suits(p->dtype, *extra) || integer != (dtype_of(*extra) == DType::kI32) || count != p->n) {
        return invalid("the bias must hold one number per feature, of a dtype that the result could have",
                       {{"bias", *extra}, {"y", y}});
      }
      out.bias = extra->untyped_data(), out.bias_dtype = *dtype_of(*extra);
    }
  }
  return ffi::Error::Success();
}

inline ffi::Error check_scratch(const ffi::AnyBuffer& scratch, int64_t needed) {
  if (scratch.element_type() == ffi::U8 && int64_t(scratch.element_count()) >= needed)
    return ffi::Error::Success();
  return invalid("the product needs " + std::to_string(needed) + " bytes of scratch", {{"scratch", scratch}});
}

}  // namespace jaxsparse

XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(jaxsparse::Options, StructMember<int32_t>("activation"),
                                      StructMember<int32_t>("scales"), StructMember<bool>("portable"));
