// The primitives of portable.h in 256 bits, but for the dot products. A tile's codes fill half of the 16 registers.
#pragma once

#include <immintrin.h>

namespace kt::KT_ISA {
constexpr int kLanes = 8;
constexpr int kPanelVectors = 1;
constexpr int kAttentionRows = 6;
constexpr int kAttentionVectors = 2;
constexpr int kPairRows = 4;
}  // namespace kt::KT_ISA

#include "kernels/simd/vectors.h"

namespace kt::KT_ISA {

KT_INLINE F32 fma(F32 a, F32 b, F32 c) { return _mm256_fmadd_ps(a, b, c); }
KT_INLINE F32 from_half(U16 halves) { return _mm256_cvtph_ps(__m128i(halves)); }
KT_INLINE U16 to_half(F32 x) { return U16(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
KT_INLINE U32 widen(U8 x) { return U32(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<int64_t>(&x)))); }
KT_INLINE I32 widen_pairs(U16 x) { return I32(_mm256_cvtepi8_epi16(__m128i(x))); }

KT_INLINE U8 narrow(I32 x) {
  const __m256i low_bytes = _mm256_shuffle_epi8(__m256i(x), _mm256_set1_epi32(0x0c080400));
  const __m128i joined = _mm_unpacklo_epi32(_mm256_castsi256_si128(low_bytes), _mm256_extracti128_si256(low_bytes, 1));
  return load<U8>(&joined);
}

KT_INLINE U32 look_up(const uint8_t (&table)[16], U32 indices) {
  return U32(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(table)), __m256i(indices)));
}

template <int kSize>
KT_INLINE void look_up_halves(const uint16_t* table, U32 (&indices)[2]) {
  const auto gather = [table](U32 lanes) {
    return U32(_mm256_i32gather_epi32(reinterpret_cast<const int*>(table), __m256i(lanes), 2));
  };
  KT_UNROLL for (U32& pairs : indices) pairs = (gather(pairs & 0xffff) & 0xffff) | gather(pairs >> 16) << 16;
}

KT_INLINE U32 spread_bits(U32 word, int to) { return (word & 15) * (0x00204081u << to) & 0x01010101u << to; }

}  // namespace kt::KT_ISA
