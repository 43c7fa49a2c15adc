#pragma once

#include <cstdint>

#include "cpu/product.h"

namespace castwise::cpu::CASTWISE_ISA {

constexpr int kLanes = CASTWISE_LANES;

using Floats [[gnu::vector_size(4 * kLanes)]] = float;
using Ints [[gnu::vector_size(4 * kLanes)]] = int32_t;
using Words [[gnu::vector_size(4 * kLanes)]] = uint32_t;
using Shorts [[gnu::vector_size(4 * kLanes)]] = int16_t;
/// One 16-bit value for each lane of the types above.
using Halves [[gnu::vector_size(2 * kLanes)]] = uint16_t;

/// The values of the 16 four-bit codes. `look_up(table, codes)` reads the low 4 bits of each lane.
struct Table {
  Floats parts[format::kCodes / kLanes];
};

template <class To, class From>
CASTWISE_INLINE To bits_as(From value) {
  return __builtin_bit_cast(To, value);
}

}  // namespace castwise::cpu::CASTWISE_ISA
