#pragma once

#include "kernels/simd/x86_256.h"

#define KT_MATMUL Avx2Matmul
#define KT_MATMUL_HEADER "kernels/avx2/matmul.h"

namespace kt::KT_ISA {

// The integer dot product, in place of portable.h's `dot`. It is fed a word at a time, so that several can be
// interleaved.
//
// vpmaddubsw multiplies unsigned codes by signed activations, and adds each two products in 16 bits. Small codes leave
// room to add several of those into `partial` before widening to 32 bits. Codes of a full byte would saturate it, so
// their zero point is subtracted and their signs are moved to the activations.
//
// Four words of Q6_K's codes overflow 16 bits, but they would not once their zero point of 32 is subtracted. So with
// kWraps the sum may wrap around, and adding the activations' `centring` does that subtraction afterwards.
template <int kWords, int kMaxCode, int kZero, bool kWraps = false>
struct Dot {
  static constexpr bool kCentred = kMaxCode > 128;
  static_assert(!kCentred || kZero == 128);
  static_assert(!kWraps || (kWords == 4 && kMaxCode == 63 && kZero == 32));
  static constexpr int kPartialWords = kCentred ? 1 : kWraps ? kWords : 32767 / (2 * 127 * kMaxCode);

  __m256i partial;
  I32 sums;

  KT_INLINE static I32 widened(__m256i halves) { return I32(_mm256_madd_epi16(halves, _mm256_set1_epi16(1))); }
  KT_INLINE static bool ends_partial(int word) {
    return !kWraps && ((word + 1) % kPartialWords == 0 || word + 1 == kWords);
  }

  KT_INLINE void add(int word, U32 codes, I32 activations) {
    __m256i weights = __m256i(codes), x = __m256i(activations);
    if constexpr (kCentred) {
      weights = __m256i(codes ^ 0x80808080);
      x = _mm256_sign_epi8(x, weights);
      weights = _mm256_abs_epi8(weights);
    }
    add_products(word, _mm256_maddubs_epi16(weights, x));
  }

  KT_INLINE void add_products(int word, __m256i products) {
    partial = word % kPartialWords == 0 ? products : _mm256_add_epi16(partial, products);
    if (ends_partial(word)) {
      sums = word < kPartialWords ? widened(partial) : sums + widened(partial);
    }
  }

  // Left alone, the compiler adds the words up as a tree, and runs out of registers.
  KT_INLINE void keep_order(int word) { ends_partial(word) ? compiler_barrier(sums) : compiler_barrier(partial); }

  KT_INLINE I32 total(int32_t negated_sum) const { return kCentred ? sums : sums + splat(negated_sum) * kZero; }

  KT_INLINE I32 total(const int16_t (&centring)[2]) const {
    return widened(_mm256_add_epi16(partial, _mm256_set1_epi32(load<int32_t>(centring))));
  }
};

struct PairSums {
  I32 sums = {};
  KT_INLINE void add(I32 a, I32 b) {
    sums = I32(_mm256_add_epi32(__m256i(sums), _mm256_madd_epi16(__m256i(a), __m256i(b))));
  }
  KT_INLINE I32 total() const { return sums; }
};

}  // namespace kt::KT_ISA
