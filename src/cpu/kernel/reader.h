// How stored elements become vectors of 16-bit values. Every kernel is a template over a reader,
// whose `stored` is the way back.
#pragma once

#include "cpu/kernel/lanes.h"

namespace castwise::cpu::CASTWISE_ISA {

/// Rounds to nearest even. The bf16 value is the upper half of each lane; the rest is garbage.
CASTWISE_INLINE Words round_finite_to_bf16(Floats value) {
  const auto bits = bits_as<Words>(value);
  return bits + 0x7FFF + ((bits >> 16) & 1);
}

CASTWISE_INLINE Words round_to_bf16(Floats value) {
  return round_finite_to_bf16(value) | bits_as<Words>(value != value);  // All ones is a NaN.
}

template <Element Precision>
CASTWISE_INLINE Halves narrow(Floats value) {
  if constexpr (Precision == Element::kBf16) {
    return high_halves(round_to_bf16(value));
  } else {
    return to_fp16(value);
  }
}

/// Reads elements that are stored in 16 bits.
template <Element Precision>
struct NarrowReader {
  using Stored = uint16_t;

  static CASTWISE_INLINE Floats floats(const Stored* source) {
    if constexpr (Precision == Element::kBf16) {
      return bits_as<Floats>(zero_extend(load<Halves>(source)) << 16);
    } else {
      return from_fp16(load<Halves>(source));
    }
  }

  static CASTWISE_INLINE Halves stored(Floats value) { return narrow<Precision>(value); }

  static CASTWISE_INLINE void store_two(Stored* target, Floats first, Floats second) {
    if constexpr (Precision == Element::kBf16) {
      store(target, join_high_halves(round_to_bf16(first), round_to_bf16(second)));
    } else {
      store(target, stored(first));
      store(target + kLanes, stored(second));
    }
  }

  /// 2 * kLanes elements, two to a lane.
  static CASTWISE_INLINE Words pairs(const Stored* source) { return load<Words>(source); }
};

/// Reads fp32 elements as if they had been cast first.
template <Element Precision>
struct RoundingReader {
  using Stored = float;

  static CASTWISE_INLINE Floats stored(Floats value) {
    if constexpr (Precision == Element::kBf16) {
      return bits_as<Floats>(round_to_bf16(value) & 0xFFFF0000);
    } else if constexpr (Precision == Element::kFp16) {
      return from_fp16(to_fp16(value));
    } else {
      return value;
    }
  }

  static CASTWISE_INLINE void store_two(Stored* target, Floats first, Floats second) {
    store(target, stored(first));
    store(target + kLanes, stored(second));
  }

  static CASTWISE_INLINE Floats floats(const Stored* source) {
    return stored(load<Floats>(source));
  }

  static CASTWISE_INLINE Words pairs(const Stored* source)
    requires(Precision == Element::kBf16)
  {
    return join_high_halves(round_to_bf16(load<Floats>(source)),
                            round_to_bf16(load<Floats>(source + kLanes)));
  }
};

/// Calls body(reader) with the reader for elements that are stored as `element`.
template <Element Precision, class Body>
CASTWISE_INLINE void with_reader(Element element, const Body& body) {
  if constexpr (Precision != Element::kFp32) {
    if (element == Precision) return body(NarrowReader<Precision>{});
  }
  body(RoundingReader<Precision>{});
}

/// Reads up to kLanes elements, `stride` apart. The other lanes are zero.
template <class Reader>
CASTWISE_INLINE Floats read_some(const typename Reader::Stored* source, int64_t stride,
                                 int64_t count) {
  if (stride == 1 && count >= kLanes) [[likely]] {
    return Reader::floats(source);
  }
  typename Reader::Stored gathered[kLanes];
  CASTWISE_UNROLL
  for (int i = 0; i < kLanes; ++i) gathered[i] = i < count ? source[i * stride] : 0;
  return Reader::floats(gathered);
}

}  // namespace castwise::cpu::CASTWISE_ISA
