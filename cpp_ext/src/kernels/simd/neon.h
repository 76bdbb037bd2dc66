// The primitives of portable.h for Arm NEON with the dot product extension. Two vectors of codes fill half
// of the 32 registers.
#pragma once

#include <arm_neon.h>

namespace kt::KT_ISA {
constexpr int kLanes = 4;
constexpr int kPanelVectors = 2;
constexpr int kAttentionRows = 6;
constexpr int kAttentionVectors = 4;
constexpr int kPairRows = 6;
}  // namespace kt::KT_ISA

#include "kernels/simd/vectors.h"

namespace kt::KT_ISA {

KT_INLINE F32 fma(F32 a, F32 b, F32 c) { return F32(vfmaq_f32(float32x4_t(c), float32x4_t(a), float32x4_t(b))); }
KT_INLINE F32 from_half(U16 halves) { return F32(vcvt_f32_f16(vreinterpret_f16_u16(uint16x4_t(halves)))); }
KT_INLINE U16 to_half(F32 x) { return U16(vreinterpret_u16_f16(vcvt_f16_f32(float32x4_t(x)))); }
KT_INLINE U32 widen(U8 x) { return __builtin_convertvector(x, U32); }
KT_INLINE I32 widen_pairs(U16 x) { return I32(vmovl_s8(int8x8_t(x))); }
KT_INLINE U8 narrow(I32 x) { return __builtin_convertvector(x, U8); }

KT_INLINE U32 look_up(const uint8_t (&table)[16], U32 indices) {
  return U32(vqtbl1q_u8(vld1q_u8(table), uint8x16_t(indices)));
}

template <int kSize>
KT_INLINE void look_up_halves(const uint16_t* table, U32 (&indices)[2]) {
  for (U32& pairs : indices) {
    KT_UNROLL for (int lane = 0; lane < kLanes; ++lane) pairs[lane] =
        table[pairs[lane] & 0xffff] | uint32_t{table[pairs[lane] >> 16]} << 16;
  }
}

KT_INLINE U32 spread_bits(U32 word, int to) { return (word & 15) * (0x00204081u << to) & 0x01010101u << to; }

// sdot takes both sides as signed. Small codes are so already, and full bytes are centred.
template <int kWords, int kMaxCode, int kZero>
KT_INLINE I32 dot(const U32* codes, const int8_t* activations, int32_t negated_sum) {
  constexpr bool kCentred = kMaxCode > 127;
  static_assert(!kCentred || kZero == 128);
  const auto weights = [&](int word) { return int8x16_t(kCentred ? codes[word] ^ 0x80808080 : codes[word]); };
  int32x4_t sums = vdupq_n_s32(kCentred ? 0 : negated_sum * kZero);
  KT_UNROLL for (int word = 0; word < kWords; word += 4) {
    const int8x16_t x = vld1q_s8(activations + 4 * word);
    sums = vdotq_laneq_s32(sums, weights(word), x, 0);
    sums = vdotq_laneq_s32(sums, weights(word + 1), x, 1);
    sums = vdotq_laneq_s32(sums, weights(word + 2), x, 2);
    sums = vdotq_laneq_s32(sums, weights(word + 3), x, 3);
  }
  return I32(sums);
}

// NEON cannot add a pair's two products as it multiplies, so they are summed apart until the end.
struct PairSums {
  int32x4_t low = {}, high = {};
  KT_INLINE void add(I32 a, I32 b) {
    low = vmlal_s16(low, vget_low_s16(int16x8_t(a)), vget_low_s16(int16x8_t(b)));
    high = vmlal_high_s16(high, int16x8_t(a), int16x8_t(b));
  }
  KT_INLINE I32 total() const { return I32(vpaddq_s32(low, high)); }
};

}  // namespace kt::KT_ISA
