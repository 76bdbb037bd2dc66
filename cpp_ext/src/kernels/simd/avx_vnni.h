#pragma once

#include "kernels/simd/x86_256.h"

namespace kt::KT_ISA {

template <int kWords, int kMaxCode, int kZero>
KT_INLINE I32 dot(const U32* codes, const int8_t* activations, int32_t negated_sum) {
  __m256i sums = __m256i(splat(negated_sum) * kZero);
  KT_UNROLL for (int word = 0; word < kWords; ++word) {
    sums =
        _mm256_dpbusd_avx_epi32(sums, __m256i(codes[word]), _mm256_set1_epi32(load<int32_t>(activations + 4 * word)));
  }
  return I32(sums);
}

struct PairSums {
  I32 sums = {};
  KT_INLINE void add(I32 a, I32 b) { sums = I32(_mm256_dpwssd_avx_epi32(__m256i(sums), __m256i(a), __m256i(b))); }
  KT_INLINE I32 total() const { return sums; }
};

}  // namespace kt::KT_ISA
