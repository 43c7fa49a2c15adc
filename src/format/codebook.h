// What the codes stand for, and which code a value gets.
#pragma once

#include <array>
#include <span>
#include <string_view>

#include "format/coded.h"

namespace castwise::format {

class Codebook {
 public:
  /// Null unless the name is "nf4" or "fp4".
  static const Codebook* find(std::string_view name);

  std::span<const float, kCodes> values() const { return values_; }

  /// Packs one block, of which only the last may be `is_short`, and returns its scale. That is not
  /// finite if an element is not.
  float encode(std::span<const float> block, bool is_short, uint8_t* packed) const;

 private:
  explicit Codebook(const std::array<float, kCodes>& values);

  std::array<float, kCodes> values_;
  std::array<float, kCodes - 1> midpoints_{};  // Between the values, in rising order.
  std::array<uint8_t, kCodes * kCodes> byte_of_ranks_{};
};

/// Encodes one block of scales, less their mean, and returns its largest magnitude. `values` rise.
float encode_nested(std::span<const float> block, std::span<const float, kNestedCodes> values,
                    uint8_t* codes);

}  // namespace castwise::format
