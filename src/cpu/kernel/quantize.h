// Turning a packed strip of bf16 pairs into int16 pairs, with one step size for each line.
//
// The step is a power of two, so a bf16 value of 128 steps or more, which is nearly all of them,
// is a whole number of steps and loses nothing. The others are rounded up or down by a fixed
// pseudo-random dither. That makes their errors independent, with zero mean, whatever the data:
// rounding to nearest would drop all the small entries of a softmax row, in the same direction.
#pragma once

#include "cpu/kernel/lanes.h"

namespace castwise::cpu::CASTWISE_ISA {

/// What quantising learns about each line of a strip. A line with inf or NaN, or too large to
/// square, becomes zeros with an infinite peak.
struct StripStats {
  Floats step;    // Zero for a line of zeros.
  Floats energy;  // The sum of squares.
  Floats peak;    // The largest magnitude.
};

/// Fills `dither` with values in (-0.5, 0.5) that depend only on their position and the stream.
inline void fill_dither(float* dither, int64_t count, uint32_t stream) {
  for (int64_t i = 0; i < count; ++i) {
    uint32_t hash = (static_cast<uint32_t>(i) * 2 + stream + 1) * 0x9E3779B1;
    hash = (hash ^ (hash >> 16)) * 0x85EBCA6B;
    hash = (hash ^ (hash >> 13)) * 0xC2B2AE35;
    // At most 0.5 - 2^-9, which fp32 can add to any int16 without reaching a tie.
    dither[i] = static_cast<float>(static_cast<int32_t>(hash)) * (0x1p-32F - 0x1p-40F);
  }
}

CASTWISE_INLINE Floats first_of(Words pairs) { return bits_as<Floats>(pairs << 16); }
CASTWISE_INLINE Floats second_of(Words pairs) { return bits_as<Floats>(pairs & 0xFFFF0000); }

CASTWISE_INLINE StripStats quantize_strip(Words* strip, int64_t cells, const float* dither) {
  Floats energies[4] = {};
  Shorts peaks{};
  const auto measure = [&](Words pairs, int chain) __attribute__((always_inline)) {
    energies[chain] = multiply_add(first_of(pairs), first_of(pairs), energies[chain]);
    energies[chain + 1] = multiply_add(second_of(pairs), second_of(pairs), energies[chain + 1]);
    peaks = greater(peaks, bits_as<Shorts>(pairs & 0x7FFF7FFF));
  };
  for (int64_t cell = 0; cell + 1 < cells; cell += 2) {
    measure(strip[cell], 0);
    measure(strip[cell + 1], 2);
  }
  if (cells % 2 != 0) measure(strip[cells - 1], 0);
  const Floats energy = (energies[0] + energies[1]) + (energies[2] + energies[3]);
  const Floats peak = greater(first_of(bits_as<Words>(peaks)), second_of(bits_as<Words>(peaks)));

  // In steps, no value reaches 2^15 and no line's norm 46000. By Cauchy-Schwarz the dot product of
  // two lines then fits in int32. The floor on the step keeps the product of two steps normal.
  const Floats least_square = greater(energy * (1 / (46000.0F * 46000.0F)), peak * peak * 0x1p-30F);
  const Ints exponent = greater(((bits_as<Ints>(least_square) >> 23) - 125) >> 1, Ints{} - 55);
  const Ints finite = energy < __builtin_inff();
  const Ints usable = finite & (peak > 0);
  const Floats scale = usable ? power_of_two(-exponent) : Floats{};

  for (int64_t cell = 0; cell < cells; ++cell) {
    const Words pairs = strip[cell];
    const Floats first = multiply_add(first_of(pairs), scale, broadcast(dither[2 * cell]));
    const Floats second = multiply_add(second_of(pairs), scale, broadcast(dither[2 * cell + 1]));
    strip[cell] = (nearest_integer(first) & 0xFFFF) | (nearest_integer(second) << 16);
  }
  return {usable ? power_of_two(exponent) : Floats{}, finite ? energy : Floats{},
          finite ? peak : broadcast(__builtin_inff())};
}

}  // namespace castwise::cpu::CASTWISE_ISA
