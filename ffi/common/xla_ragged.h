// Reading the operands that ragged products have beside those of plain ones.
#pragma once

#include "common/xla.h"

namespace jaxsparse {

// The attributes of a ragged product. Of its last operands, the first are those that these announce, in this
// order.
struct RaggedOptions {
  int32_t all_groups;  // if there are more than it has sizes, an operand has the first one's row
  bool layered;        // an operand has each matrix's index in the leaves
  int32_t group_size;  // if this is not zero, an operand has the scales of such groups of inputs
};

// What a product takes beside x, its matrices and its epilogue.
struct Extras {
  std::optional<ffi::AnyBuffer> layer, group_scales;
  int32_t group_size = 0;
  std::optional<ffi::AnyBuffer> sizes, start;
  int32_t all_groups = 0;
  int skipped = 0;  // how many of these are among the last operands

  ffi::Error read_ragged(const ffi::AnyBuffer& given_sizes, const ffi::RemainingArgs& rest,
                         const RaggedOptions& options) {
    sizes = given_sizes, all_groups = options.all_groups, group_size = options.group_size;
    const std::pair<bool, std::optional<ffi::AnyBuffer>*> wanted[] = {
        {all_groups > int64_t(sizes->element_count()), &start},
        {options.layered, &layer},
        {group_size != 0, &group_scales}};
    for (const auto& [is_given, buffer] : wanted) {
      if (!is_given) continue;
      const auto found = rest.get<ffi::AnyBuffer>(skipped++);
      if (found.has_error()) return found.error();
      *buffer = *found;
    }
    return ffi::Error::Success();
  }

  // Sets the product's layers and groups. Until then, `p->matrices` counts those of its leaves.
  template <typename Product>
  ffi::Error apply_to(Product* p) const {
    const auto numbers = [](const ffi::AnyBuffer& buffer, int64_t count) {
      const bool fits =
          buffer.element_type() == ffi::S32 && int64_t(buffer.element_count()) == count && count > 0;
      return fits ? static_cast<const int32_t*>(buffer.untyped_data()) : nullptr;
    };
    if (layer) {
      const int64_t count = sizes ? least<int64_t>(sizes->element_count(), kMaxDimension) : 1;
      if (!(p->layer = numbers(*layer, count)) || p->sharers.value != 1)
        return invalid("a layer needs one int32 as its index, and a pattern of its own", {{"layer", *layer}});
      p->layers = std::exchange(p->matrices, count);
    }
    if (!sizes) return ffi::Error::Success();
    p->ragged = {numbers(*sizes, p->matrices), start ? numbers(*start, 1) : nullptr, all_groups};
    if (!p->ragged.sizes || (start && !p->ragged.start) || all_groups < p->matrices)
      return invalid("expected an int32 size for each matrix, and at most one int32 start",
                     {{"sizes", *sizes}});
    return ffi::Error::Success();
  }
};

// A ragged product's last result is its scratch.
inline ffi::Error read_ragged_scratch(const ffi::AnyBuffer& scratch, Ragged* ragged) {
  if (scratch.element_type() != ffi::U8 || !is_aligned(scratch.untyped_data(), 16))
    return invalid("scratch must be bytes, aligned to 16", {{"scratch", scratch}});
  ragged->scratch = scratch.untyped_data(), ragged->scratch_size = scratch.element_count();
  return ffi::Error::Success();
}

// The operands are x, the matrices' leaves, the sizes, and the rest.
template <typename Context, int Leaves>
auto ragged_binding() {
  using In = ffi::AnyBuffer;
  return operands<Context, Leaves + 2>()
      .RemainingArgs()
      .template Attr<Options>("options")
      .template Attr<RaggedOptions>("ragged")
      .template Ret<In>()
      .template Ret<In>();
}

}  // namespace jaxsparse

XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(jaxsparse::RaggedOptions, StructMember<int32_t>("all_groups"),
                                      StructMember<bool>("layered"), StructMember<int32_t>("group_size"));
