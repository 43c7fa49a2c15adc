#pragma once

#include <arm_neon.h>

#define CASTWISE_LANES 4
#include "cpu/isa/types.h"

namespace castwise::cpu::CASTWISE_ISA {

// 32 registers: 6 x 4 sums, 4 vectors of b, and broadcasts of a.
constexpr int kTileVectors = 4;

CASTWISE_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }

CASTWISE_INLINE Words zero_extend(Halves value) { return vmovl_u16(value); }

CASTWISE_INLINE Halves high_halves(Words value) { return vshrn_n_u32(value, 16); }

CASTWISE_INLINE Floats look_up(const Table& table, Words codes) {
  const Words bytes = (codes & 0xF) * 0x04040404 + 0x03020100;
  return bits_as<Floats>(vqtbl4q_u8(bits_as<uint8x16x4_t>(table), bits_as<uint8x16_t>(bytes)));
}

CASTWISE_INLINE Floats from_fp16(Halves value) { return vcvt_f32_f16(vreinterpret_f16_u16(value)); }

CASTWISE_INLINE Halves to_fp16(Floats value) { return vreinterpret_u16_f16(vcvt_f16_f32(value)); }

}  // namespace castwise::cpu::CASTWISE_ISA
