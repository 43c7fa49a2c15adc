// How 4-bit codes become vectors: a block's 16 values are a table in registers, and each lane looks
// its code up in it.
#pragma once

#include "cpu/kernel/reader.h"

namespace castwise::cpu::CASTWISE_ISA {

/// One broadcast and one shift put a code in each lane. With 16 lanes the broadcast is of two
/// words, so the lanes alternate between the first eight elements and the second.
CASTWISE_INLINE constexpr int element_in(int lane) {
  return kLanes == 16 ? lane % 2 * 8 + lane / 2 : lane;
}

CASTWISE_INLINE constexpr int lane_of(int element) {
  return kLanes == 16 ? element % 8 * 2 + element / 8 : element;
}

template <int... Lane>
CASTWISE_INLINE Floats in_lane_order(Floats value, std::integer_sequence<int, Lane...>) {
  return __builtin_shufflevector(value, value, element_in(Lane)...);
}

template <int... Lane>
CASTWISE_INLINE Floats in_element_order(Floats value, std::integer_sequence<int, Lane...>) {
  return __builtin_shufflevector(value, value, lane_of(Lane)...);
}

/// The next kLanes codes, each in the low bits of a lane.
template <int... Lane>
CASTWISE_INLINE Words codes_at(const uint8_t* packed, std::integer_sequence<int, Lane...>) {
  constexpr Words kShifts{4 * ((element_in(Lane) % 8) ^ 1)...};
  if constexpr (kLanes == 16) {
    using Longs [[gnu::vector_size(4 * kLanes)]] = uint64_t;
    return bits_as<Words>(Longs{} + load<uint64_t>(packed)) >> kShifts;
  } else if constexpr (kLanes == 8) {
    return (Words{} + load<uint32_t>(packed)) >> kShifts;
  } else {
    return (Words{} + load<uint16_t>(packed)) >> kShifts;
  }
}

/// What the codes of one block stand for.
template <Element Precision>
CASTWISE_INLINE Table table_of(const Table& values, float scale) {
  Table table;
  CASTWISE_UNROLL
  for (int i = 0; i < format::kCodes / kLanes; ++i) {
    const Floats exact = values.parts[i] * broadcast(scale);
    // A third of the work for one row, so it skips the test for NaN: scales are finite.
    table.parts[i] = Precision == Element::kBf16
                         ? bits_as<Floats>(round_finite_to_bf16(exact) & 0xFFFF0000)
                         : RoundingReader<Precision>::stored(exact);
  }
  return table;
}

/// Writes `count` consecutive elements in fp32.
inline void decode(const format::Coded& given, int64_t first, int64_t count, float* target) {
  const format::Coded coded = given;  // A copy, which the stores cannot alias.
  const auto values = load<Table>(coded.values);
  const int64_t end = first + count;
  int64_t at = first;
  for (; at < end && at % kLanes != 0; ++at) *target++ = coded.at(at);
  while (at + kLanes <= end) {
    const int64_t block = at >> coded.block_shift;
    const Table table = table_of<Element::kFp32>(values, coded.scale(block));
    const int64_t stop = lesser(end, (block + 1) << coded.block_shift);
    for (; at + kLanes <= stop; at += kLanes, target += kLanes) {
      const Floats weights = look_up(table, codes_at(coded.packed + (at >> 1), kEachLane));
      store(target, in_element_order(weights, kEachLane));
    }
  }
  for (; at < end; ++at) *target++ = coded.at(at);
}

/// Decodes the top left corner of a 4-bit matrix into `target`, keeping its orientation.
CASTWISE_INLINE Matrix decoded(const Matrix& source, int64_t rows, int64_t cols, float* target) {
  const bool by_rows = source.col_stride == 1;
  const int64_t length = by_rows ? cols : rows;
  const int64_t stride = by_rows ? source.row_stride : source.col_stride;
  for (int64_t run = 0; run < (by_rows ? rows : cols); ++run) {
    decode(source.coded(), source.origin + run * stride, length, target + run * length);
  }
  const Matrix runs{target, Element::kFp32, length, 1};
  return by_rows ? runs : runs.transposed();
}

}  // namespace castwise::cpu::CASTWISE_ISA
