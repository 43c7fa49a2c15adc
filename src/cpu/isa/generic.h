#pragma once

#define CASTWISE_LANES 4
#include "cpu/isa/types.h"

namespace castwise::cpu::CASTWISE_ISA {

// Fits the 16 registers of SSE2.
constexpr int kTileVectors = 2;

CASTWISE_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }

CASTWISE_INLINE Words zero_extend(Halves value) { return __builtin_convertvector(value, Words); }

CASTWISE_INLINE Halves high_halves(Words value) {
  return __builtin_convertvector(value >> 16, Halves);
}

CASTWISE_INLINE Floats look_up(const Table& table, Words codes) {
  const auto* values = reinterpret_cast<const float*>(table.parts);
  codes &= 0xF;
  return Floats{values[codes[0]], values[codes[1]], values[codes[2]], values[codes[3]]};
}

CASTWISE_INLINE Floats from_fp16(Halves value) {
  const Words wide = zero_extend(value);
  const Words magnitude = wide & 0x7FFF;
  const Words rebiased = (magnitude << 13) + ((127 - 15) << 23);
  const auto subnormal =
      bits_as<Words>(__builtin_convertvector(bits_as<Ints>(magnitude), Floats) * 0x1p-24F);
  const Words finite = magnitude < 0x0400 ? subnormal : rebiased;
  const Words result = magnitude >= 0x7C00 ? rebiased | 0x7F800000 : finite;
  return bits_as<Floats>(result | ((wide & 0x8000) << 16));
}

CASTWISE_INLINE Halves to_fp16(Floats value) {
  const Words magnitude = bits_as<Words>(value) & 0x7FFFFFFF;
  const Words normal = (magnitude - ((127 - 15) << 23) + 0xFFF + ((magnitude >> 13) & 1)) >> 13;
  // Floats just above 0.5 are 2^-24 apart, like fp16 subnormals, so the addition rounds for us.
  const Words subnormal = bits_as<Words>(bits_as<Floats>(magnitude) + 0.5F) & 0x7FF;
  Words result = magnitude < 0x38800000 ? subnormal : normal;
  result = magnitude >= 0x47800000 ? Words{} + 0x7C00 : result;
  result = magnitude > 0x7F800000 ? Words{} + 0x7E00 : result;
  return high_halves((result << 16) | (bits_as<Words>(value) & 0x80000000));
}

}  // namespace castwise::cpu::CASTWISE_ISA
