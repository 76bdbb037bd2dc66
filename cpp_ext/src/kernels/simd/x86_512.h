// The primitives of portable.h in 512 bits, but for the dot products. A panel is two vectors wide, so that each
// broadcast activation feeds two dot products; their codes fill half of the 32 registers.
#pragma once

#include <immintrin.h>

namespace kt::KT_ISA {
constexpr int kLanes = 16;
constexpr int kPanelVectors = 2;
constexpr int kAttentionRows = 6;
constexpr int kAttentionVectors = 4;
constexpr int kPairRows = 8;
}  // namespace kt::KT_ISA

#include "kernels/simd/vectors.h"

namespace kt::KT_ISA {

KT_INLINE F32 fma(F32 a, F32 b, F32 c) { return _mm512_fmadd_ps(a, b, c); }
KT_INLINE F32 from_half(U16 halves) { return _mm512_cvtph_ps(__m256i(halves)); }
KT_INLINE U16 to_half(F32 x) { return U16(_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
KT_INLINE U32 widen(U8 x) { return U32(_mm512_cvtepu8_epi32(__m128i(x))); }
KT_INLINE I32 widen_pairs(U16 x) { return I32(_mm512_cvtepi8_epi16(__m256i(x))); }
KT_INLINE U8 narrow(I32 x) { return U8(_mm512_cvtepi32_epi8(__m512i(x))); }

KT_INLINE U32 look_up(const uint8_t (&table)[16], U32 indices) {
  return U32(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load<__m128i>(table)), __m512i(indices)));
}

// A tree of 64-entry permutes, with an index's upper bits choosing between branches. On Zen 5 that beats a
// gather even for 2048 entries. Two vectors share each load of the table.
template <int kSize>
KT_INLINE void look_up_halves(const uint16_t* table, U32 (&indices)[2]) {
  if constexpr (kSize == 64) {
    asm volatile("" : "+r"(table));  // or the compiler loads the table once for all tiles, and spills it
    const __m512i low = load<__m512i>(table), high = load<__m512i>(table + 32);
    KT_UNROLL for (U32& pairs : indices) pairs = U32(_mm512_permutex2var_epi16(low, __m512i(pairs), high));
  } else {
    U32 lower[2] = {indices[0], indices[1]}, upper[2] = {indices[0], indices[1]};
    look_up_halves<kSize / 2>(table, lower);
    look_up_halves<kSize / 2>(table + kSize / 2, upper);
    KT_UNROLL for (int which = 0; which < 2; ++which) {
      const auto is_upper = _mm512_test_epi16_mask(__m512i(indices[which]), _mm512_set1_epi16(kSize / 2));
      indices[which] = U32(_mm512_mask_blend_epi16(is_upper, __m512i(lower[which]), __m512i(upper[which])));
      compiler_barrier(indices[which]);
    }
  }
}

KT_INLINE U32 spread_bits(U32 word, int to) {
  constexpr U32 kNibbles = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return U32(_mm512_permutexvar_epi32(__m512i(word), __m512i((kNibbles * 0x00204081 & 0x01010101) << to)));
}

}  // namespace kt::KT_ISA
