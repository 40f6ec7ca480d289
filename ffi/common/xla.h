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

namespace jaxsparse {

namespace ffi = xla::ffi;

// Handlers by the name of their custom-call target.
using Handlers = std::vector<std::pair<const char*, XLA_FFI_Handler*>>;

inline std::optional<DType> float_dtype(const ffi::AnyBuffer& buffer) {
  switch (buffer.element_type()) {
    case ffi::BF16:
      return DType::kBF16;
    case ffi::F16:
      return DType::kF16;
    case ffi::F32:
      return DType::kF32;
    case ffi::F64:
      return DType::kF64;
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

// Reads the result, the optional bias and the activation of a product of `dtype` operands.
inline ffi::Error read_output(DType dtype, const ffi::AnyBuffer& y, const ffi::RemainingArgs& rest,
                              int32_t activation, Output* out) {
  const auto suits = [&](const ffi::AnyBuffer& buffer) {
    return float_dtype(buffer) == dtype || (float_dtype(buffer) == DType::kF32 && size_of(dtype) == 2);
  };
  if (!suits(y))
    return invalid("the result must have the operands' dtype, or float32 for 16-bit ones", {{"y", y}});
  if (activation < 0 || activation > int(Activation::kSilu)) {
    return ffi::Error::InvalidArgument("jaxsparse: unknown activation " + std::to_string(activation));
  }
  *out = {y.untyped_data(), nullptr, *float_dtype(y), dtype, Activation(activation)};
  if (rest.size() == 0) return ffi::Error::Success();
  const auto bias = rest.get<ffi::AnyBuffer>(0);
  if (rest.size() > 1 || bias.has_error())
    return ffi::Error::InvalidArgument("jaxsparse: expected at most one bias");
  if (!suits(*bias) || int64_t(bias->element_count()) != last_dimension(y)) {
    return invalid("the bias must hold one number per feature, of a dtype that the result could have",
                   {{"bias", *bias}, {"y", y}});
  }
  out->bias = bias->untyped_data(), out->bias_dtype = *float_dtype(*bias);
  return ffi::Error::Success();
}

}  // namespace jaxsparse
