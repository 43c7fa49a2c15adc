// The pieces of a softmax.
#pragma once

#include "cpu/kernel/lanes.h"

namespace castwise::cpu::CASTWISE_ISA {

constexpr float kMinusInfinity = -__builtin_inff();

/// e^x for x <= 0, to 4e-6. Results under 2^-100 become zero, because subnormal sums are slow.
CASTWISE_INLINE Floats exp_of_negative(Floats x) {
  constexpr float kRounder = 0x1.8p23F;  // Adding it leaves the nearest integer in the low bits.
  const Floats power = x * 1.44269504F;
  const Floats shifted = power + kRounder;
  const Floats fraction = power - (shifted - kRounder);
  Floats result = broadcast(9.5701019e-3F);
  constexpr float kCoefficients[]{5.5917860e-2F, 2.4024745e-1F, 6.9312181e-1F, 9.9999926e-1F};
  CASTWISE_UNROLL
  for (const float coefficient : kCoefficients) {
    result = multiply_add(result, fraction, broadcast(coefficient));
  }
  return power < -100 ? Floats{} : result * power_of_two(bits_as<Ints>(shifted));
}

/// What to subtract from the scores: their peak, unless all are masked.
template <class Value>
CASTWISE_INLINE Value offset_for(Value peak) {
  return peak == kMinusInfinity ? Value{} : peak;
}

/// What to divide the weighted values by: the sum of the weights, unless all are masked.
template <class Value>
CASTWISE_INLINE Value divisor_for(Value total) {
  return total == 0 ? Value{} + 1 : total;
}

}  // namespace castwise::cpu::CASTWISE_ISA
