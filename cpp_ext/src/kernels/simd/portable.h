// The primitives in plain vector C++, for any CPU. This file also defines what each must do.
#pragma once

namespace kt::KT_ISA {
constexpr int kLanes = 4;
constexpr int kPanelVectors = 1;
// The register tile of attention: queries by vectors of positions or values.
constexpr int kAttentionRows = 4;
constexpr int kAttentionVectors = 2;
// The queries in the register tile of integer attention, which is two vectors wide.
constexpr int kPairRows = 4;
}  // namespace kt::KT_ISA

#include "kernels/simd/vectors.h"

namespace kt::KT_ISA {

KT_INLINE F32 fma(F32 a, F32 b, F32 c) { return a * b + c; }

KT_INLINE F32 from_half(U16 halves) {
  const U32 bits = __builtin_convertvector(halves, U32), magnitude = bits & 0x7fff;
  const F32 normal = F32((magnitude << 13) + (magnitude >= 0x7c00 ? 224u << 23 : 112u << 23));
  return F32(U32(magnitude < 0x400 ? to_float(magnitude) * 0x1p-24f : normal) | (bits & 0x8000) << 16);
}

// Rounds to nearest even. The input is a NaN or within float16's range.
KT_INLINE U16 to_half(F32 x) {
  const U32 magnitude = U32(x) & 0x7fffffff;
  const U32 normal = (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  const U32 subnormal = U32(F32(magnitude) + 0.5f) & 0x7ff;  // floats near 0.5 are 2^-24 apart
  const U32 half = x != x ? U32{} + 0x7e00 : magnitude < 113u << 23 ? subnormal : normal;
  return __builtin_convertvector(half | (U32(x) >> 16 & 0x8000), U16);
}

KT_INLINE U32 widen(U8 x) { return __builtin_convertvector(x, U32); }

// Each two signed bytes, as a lane of two 16-bit codes.
KT_INLINE I32 widen_pairs(U16 x) {
  using I8 = int8_t __attribute__((vector_size(2 * kLanes)));
  return I32(__builtin_convertvector(I8(x), I16));
}

// The low byte of each lane.
KT_INLINE U8 narrow(I32 x) { return __builtin_convertvector(x, U8); }

// Replaces each byte, which is below 16, with its entry in the table.
KT_INLINE U32 look_up(const uint8_t (&table)[16], U32 indices) {
  Bytes bytes = Bytes(indices);
  for (int index = 0; index < 4 * kLanes; ++index) bytes[index] = table[bytes[index]];
  return U32(bytes);
}

// Replaces each 16-bit half, which is below kSize, with its entry in the table.
template <int kSize>
KT_INLINE void look_up_halves(const uint16_t* table, U32 (&indices)[2]) {
  for (U32& pairs : indices) {
    KT_UNROLL for (int lane = 0; lane < kLanes; ++lane) pairs[lane] =
        table[pairs[lane] & 0xffff] | uint32_t{table[pairs[lane] >> 16]} << 16;
  }
}

// The low four bits of each lane, one to each byte, at bit `to`.
KT_INLINE U32 spread_bits(U32 word, int to) { return (word & 15) * (0x00204081u << to) & 0x01010101u << to; }

// The integer dot product: in each lane, the sum of (code - kZero) * activation over kWords words of four codes.
// Codes are at most kMaxCode, and `negated_sum` is minus the sum of those activations.
template <int kWords, int kMaxCode, int kZero>
KT_INLINE I32 dot(const U32* codes, const int8_t* activations, int32_t negated_sum) {
  I32 sums = splat(negated_sum * kZero);
  for (int word = 0; word < kWords; ++word) {
    const I16 x = I16(splat(load<int32_t>(activations + 4 * word)));
    const I32 even = I32(I16(codes[word] & 0x00ff00ff) * (x << 8 >> 8));
    const I32 odd = I32(I16(codes[word] >> 8 & 0x00ff00ff) * (x >> 8));
    sums += (even << 16 >> 16) + (even >> 16) + (odd << 16 >> 16) + (odd >> 16);
  }
  return sums;
}

// The 16-bit dot product. A lane of `a` and of `b` is a pair of signed codes, and both products go to the lane's sum.
// The total is exact if it fits 32 bits.
struct PairSums {
  U32 sums = {};
  KT_INLINE void add(I32 a, I32 b) { sums += U32((a << 16 >> 16) * (b << 16 >> 16)) + U32((a >> 16) * (b >> 16)); }
  KT_INLINE I32 total() const { return I32(sums); }
};

}  // namespace kt::KT_ISA
