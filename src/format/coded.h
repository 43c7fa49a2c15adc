// The 4-bit format of bitsandbytes, as a reader sees it.
//
// The weight is flattened and cut into blocks, which may cross rows. An element is a code, and
// stands for the code's value times its block's scale. The even element is in a byte's high half.
//
// Code for every instruction set includes this header, so its functions are always inlined.
#pragma once

#include <cstdint>

namespace castwise::format {

constexpr int kCodes = 16;
constexpr int64_t kSmallestBlock = 32;
constexpr int64_t kLargestBlock = 4096;

/// Nested scales are themselves 8-bit codes, in blocks of 256, around their mean.
constexpr int kNestedCodes = 256;
constexpr int64_t kNestedBlock = 256;

struct Coded {
  const uint8_t* packed = nullptr;
  const float* values = nullptr;  // Of the 16 codes.
  int block_shift = 0;
  const float* absmax = nullptr;          // Of each block, or if nested of each block of scales.
  const uint8_t* nested_codes = nullptr;  // Null unless the scales are nested.
  const float* nested_values = nullptr;
  float nested_offset = 0;

  [[gnu::always_inline]] float scale(int64_t block) const {
    if (nested_codes == nullptr) return absmax[block];
    return nested_values[nested_codes[block]] * absmax[block / kNestedBlock] + nested_offset;
  }

  [[gnu::always_inline]] float at(int64_t element) const {
    const int code = (packed[element >> 1] >> ((element & 1) == 0 ? 4 : 0)) & 0xF;
    return values[code] * scale(element >> block_shift);
  }
};

}  // namespace castwise::format
