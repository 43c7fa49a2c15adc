// Loads, stores and shuffles, for any number of lanes.
#pragma once

#include <utility>

#include "cpu/isa/vec.h"

#define CASTWISE_UNROLL _Pragma("GCC unroll 16")

namespace castwise::cpu::CASTWISE_ISA {

// Not std::min: a copy that was not inlined would be shared between instruction sets.
CASTWISE_INLINE constexpr int64_t lesser(int64_t a, int64_t b) { return a < b ? a : b; }

template <class Vector>
CASTWISE_INLINE Vector load(const void* source) {
  Vector value;
  std::memcpy(&value, source, sizeof(value));
  return value;
}

template <class Vector>
CASTWISE_INLINE void store(void* target, Vector value) {
  std::memcpy(target, &value, sizeof(value));
}

CASTWISE_INLINE Floats broadcast(float value) { return value - Floats{}; }

template <class Vector>
CASTWISE_INLINE Vector greater(Vector a, Vector b) {
  return a > b ? a : b;
}

CASTWISE_INLINE Floats to_floats(Ints value) { return __builtin_convertvector(value, Floats); }

/// Only the low 9 bits of the exponent count.
CASTWISE_INLINE Floats power_of_two(Ints exponent) {
  return bits_as<Floats>((bits_as<Words>(exponent) + 127) << 23);
}

constexpr auto kEachLane = std::make_integer_sequence<int, kLanes>{};

CASTWISE_INLINE Ints lane_numbers() {
  return []<int... Lane>(std::integer_sequence<int, Lane...>) { return Ints{Lane...}; }(kEachLane);
}

/// Swaps neighbouring runs of `Run` lanes.
template <int Run, int... Lane>
CASTWISE_INLINE Floats swap_runs(Floats value, std::integer_sequence<int, Lane...>) {
  return __builtin_shufflevector(value, value, (Lane ^ Run)...);
}

template <int Run = kLanes / 2>
CASTWISE_INLINE float sum_of_lanes(Floats value) {
  if constexpr (Run == 0) {
    return value[0];
  } else {
    return sum_of_lanes<Run / 2>(value + swap_runs<Run>(value, kEachLane));
  }
}

template <int Run = kLanes / 2>
CASTWISE_INLINE float greatest_of_lanes(Floats value) {
  if constexpr (Run == 0) {
    return value[0];
  } else {
    return greatest_of_lanes<Run / 2>(greater(value, swap_runs<Run>(value, kEachLane)));
  }
}

/// From each pair of runs of `Run` lanes, the first (Which = 0) or second of a, then that of b.
template <int Run, int Which, int... Lane>
CASTWISE_INLINE Words pick_runs(Words a, Words b, std::integer_sequence<int, Lane...>) {
  return __builtin_shufflevector(a, b,
                                 ((Lane & ~Run) + Which * Run + ((Lane & Run) ? kLanes : 0))...);
}

/// Interleaves the first (Which = 0) or second two of every four lanes.
template <int Which, int... Lane>
CASTWISE_INLINE Words interleave(Words a, Words b, std::integer_sequence<int, Lane...>) {
  return __builtin_shufflevector(a, b,
                                 (Lane / 4 * 4 + Which * 2 + Lane % 4 / 2 + Lane % 2 * kLanes)...);
}

template <int Run>
CASTWISE_INLINE void transpose_runs(Words (&rows)[kLanes]) {
  if constexpr (Run < kLanes) {
    CASTWISE_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      if ((i & Run) != 0) continue;
      const Words first = pick_runs<Run, 0>(rows[i], rows[i + Run], kEachLane);
      rows[i + Run] = pick_runs<Run, 1>(rows[i], rows[i + Run], kEachLane);
      rows[i] = first;
    }
    transpose_runs<2 * Run>(rows);
  }
}

/// Every shuffle here is a single instruction on AVX2, AVX-512 and NEON.
CASTWISE_INLINE void transpose(Words (&rows)[kLanes]) {
  CASTWISE_UNROLL
  for (int i = 0; i < kLanes; i += 4) {
    const Words low01 = interleave<0>(rows[i], rows[i + 1], kEachLane);
    const Words high01 = interleave<1>(rows[i], rows[i + 1], kEachLane);
    const Words low23 = interleave<0>(rows[i + 2], rows[i + 3], kEachLane);
    const Words high23 = interleave<1>(rows[i + 2], rows[i + 3], kEachLane);
    rows[i] = pick_runs<2, 0>(low01, low23, kEachLane);
    rows[i + 1] = pick_runs<2, 1>(low01, low23, kEachLane);
    rows[i + 2] = pick_runs<2, 0>(high01, high23, kEachLane);
    rows[i + 3] = pick_runs<2, 1>(high01, high23, kEachLane);
  }
  transpose_runs<4>(rows);
}

template <int... Half>
CASTWISE_INLINE Words join_high_halves(Words a, Words b, std::integer_sequence<int, Half...>) {
  return bits_as<Words>(
      __builtin_shufflevector(bits_as<Shorts>(a), bits_as<Shorts>(b), (2 * Half + 1)...));
}

/// The upper 16 bits of each lane of a, then of b.
CASTWISE_INLINE Words join_high_halves(Words a, Words b) {
  return join_high_halves(a, b, std::make_integer_sequence<int, 2 * kLanes>{});
}

}  // namespace castwise::cpu::CASTWISE_ISA
