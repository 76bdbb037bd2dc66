// AVX-512 without VNNI, as Skylake Xeons have it.
#pragma once

#include "kernels/simd/x86_512.h"

namespace kt::KT_ISA {

// vpmaddubsw multiplies unsigned codes by signed activations, and adds each two products in 16 bits. As many of those
// as cannot overflow are added up before they are widened to 32 bits, which also multiplies them by kFactor.
template <int kWords, int kMaxCode, int kFactor, class Codes>
KT_INLINE I32 add_products(I32 sums, const Codes& codes, const int8_t* activations) {
  constexpr int kPartialWords = 32767 / (2 * 127 * kMaxCode);
  __m512i partial = {};
  KT_UNROLL for (int word = 0; word < kWords; ++word) {
    const __m512i x = _mm512_set1_epi32(load<int32_t>(activations + 4 * word));
    const __m512i products = _mm512_maddubs_epi16(__m512i(codes(word)), x);
    partial = word % kPartialWords == 0 ? products : _mm512_add_epi16(partial, products);
    if ((word + 1) % kPartialWords == 0 || word + 1 == kWords) {
      sums += I32(_mm512_madd_epi16(partial, _mm512_set1_epi16(kFactor)));
    }
  }
  return sums;
}

// Codes of a full byte would saturate vpmaddubsw, and AVX-512 has no vpsignb to move their signs as AVX2 does. So
// they are multiplied a nibble at a time.
template <int kWords, int kMaxCode, int kZero>
KT_INLINE I32 dot(const U32* codes, const int8_t* activations, int32_t negated_sum) {
  const I32 sums = splat(negated_sum) * kZero;
  if constexpr (kMaxCode <= 128) {
    return add_products<kWords, kMaxCode, 1>(sums, [&](int word) KT_INLINE_LAMBDA { return codes[word]; }, activations);
  } else {
    const auto low = [&](int word) KT_INLINE_LAMBDA { return codes[word] & 0x0f0f0f0f; };
    const auto high = [&](int word) KT_INLINE_LAMBDA { return codes[word] >> 4 & 0x0f0f0f0f; };
    return add_products<kWords, 15, 16>(add_products<kWords, 15, 1>(sums, low, activations), high, activations);
  }
}

struct PairSums {
  I32 sums = {};
  KT_INLINE void add(I32 a, I32 b) {
    sums = I32(_mm512_add_epi32(__m512i(sums), _mm512_madd_epi16(__m512i(a), __m512i(b))));
  }
  KT_INLINE I32 total() const { return sums; }
};

}  // namespace kt::KT_ISA
