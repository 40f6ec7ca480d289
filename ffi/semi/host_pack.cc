#include "semi/host_pack.h"

namespace jaxsparse::semi {

using namespace host;

namespace {

constexpr int kGroups = kColumns / 4;  // in a row of a tile

// What a tile's row keeps. A group that has fewer than two nonzeros fills up with its first zeros.
template <typename E>
struct Groups {
  E first[kGroups], second[kGroups];
  uint8_t codes[kGroups];
  E nonzeros = 0, overfull = 0;

  // Has no branches, so that the compiler vectorises it.
  Groups(const E (&row)[kColumns], E magnitude) {
    E counts[kGroups], wide_codes[kGroups];
    for (int g = 0; g < kGroups; ++g) {
      const E a = row[4 * g], b = row[4 * g + 1], c = row[4 * g + 2], d = row[4 * g + 3];
      const auto ones_if = [](bool condition) { return E(-E(condition)); };
      const auto pick = [](E mask, E yes, E no) { return E(no ^ ((yes ^ no) & mask)); };
      const E has_a = ones_if(a & magnitude), has_b = ones_if(b & magnitude), has_c = ones_if(c & magnitude),
              has_d = ones_if(d & magnitude), skips_a = (has_b & (has_c | has_d)) | (has_c & has_d);
      first[g] = pick(skips_a, pick(has_b, b, c), a), second[g] = pick(has_d, d, pick(has_c, c, b));
      wide_codes[g] = (skips_a & pick(has_b, 1, 2)) | pick(has_d, 12, pick(has_c, 8, 4));
      counts[g] = -(has_a + has_b + has_c + has_d);
    }
    for (int g = 0; g < kGroups; ++g)
      codes[g] = wide_codes[g], nonzeros += counts[g], overfull |= E(counts[g] + 1) & 4;
  }

  uint16_t word(int w) const {
    uint32_t four;
    std::memcpy(&four, codes + 4 * w, 4);
    four |= four >> 4;
    return (four & 0xFF) | (four >> 8 & 0xFF00);
  }
};

}  // namespace

int64_t transpose_and_pack(const Strip& from, uint64_t magnitude, const Strip& values, const Strip& meta) {
  return with_elements(from.size, [&](auto bits) -> int64_t {
    using E = decltype(bits);
    int64_t nonzeros = 0;
    const bool fits = for_each_tile(from, [&](int64_t top, int64_t left, int height, int width) {
      E kept[kColumns / 2][kRows], row[kColumns] = {};
      uint16_t words[kColumns / 16][kRows];
      const int count = ceil_div(width, 16);
      for (int i = 0; i < height; ++i) {
        std::memcpy(row, at<E>(from, top + i, left), width * sizeof(E));
        const Groups<E> groups(row, magnitude);
        if (groups.overfull) return false;
        nonzeros += groups.nonzeros;
        for (int g = 0; g < kGroups; ++g)
          kept[2 * g][i] = groups.first[g], kept[2 * g + 1][i] = groups.second[g];
        for (int w = 0; w < kGroups / 4; ++w) words[w][i] = groups.word(w);
      }
      flush(kept, 8 * count, height, values, left / 2, top);
      flush(words, count, height, meta, left / 16, top);
      return true;
    });
    return fits ? nonzeros : -1;
  });
}

}  // namespace jaxsparse::semi
