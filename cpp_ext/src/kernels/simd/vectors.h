// The compiler's own vector types, at the width that the including instruction set has chosen with kLanes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <utility>

#include "kernels/kernels.h"

// Emulated or instrumented, the kernels would take many minutes to compile with their loops unrolled.
#ifdef KT_ROLLED
#define KT_INLINE inline
#define KT_INLINE_LAMBDA
#define KT_UNROLL
#else
#define KT_INLINE [[gnu::always_inline]] inline
#define KT_INLINE_LAMBDA __attribute__((always_inline))
#define KT_UNROLL _Pragma("GCC unroll 32")
#endif

namespace kt::KT_ISA {

using F32 = float __attribute__((vector_size(4 * kLanes)));
using I32 = int32_t __attribute__((vector_size(4 * kLanes)));
using U32 = uint32_t __attribute__((vector_size(4 * kLanes)));
using U16 = uint16_t __attribute__((vector_size(2 * kLanes)));
using U8 = uint8_t __attribute__((vector_size(kLanes)));
using I16 = int16_t __attribute__((vector_size(4 * kLanes)));
using Bytes = uint8_t __attribute__((vector_size(4 * kLanes)));

template <class Vector>
KT_INLINE Vector load(const void* from) {
  Vector vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

template <class Vector>
KT_INLINE void store(void* to, Vector vector) {
  std::memcpy(to, &vector, sizeof vector);
}

// Makes the compiler finish computing `value` here, and emits no instruction. Without it, the compiler gathers a
// block's prefetches into one burst and reorders its loads, which costs half of the memory bandwidth.
template <class Vector>
KT_INLINE void compiler_barrier(Vector& value) {
#if defined(__AVX2__)
  asm volatile("" : "+v"(value) : : "memory");
#elif defined(__aarch64__)
  asm volatile("" : "+w"(value) : : "memory");
#else
  asm volatile("" : "+m"(value) : : "memory");
#endif
}

// Subtracting zero, unlike adding it, changes no float, so the compiler emits a bare broadcast.
KT_INLINE F32 splat(float value) { return value - F32{}; }
KT_INLINE I32 splat(int32_t value) { return value - I32{}; }

KT_INLINE F32 to_float(I32 x) { return __builtin_convertvector(x, F32); }
KT_INLINE F32 to_float(U32 x) { return to_float(I32(x)); }  // for values below 2^31
KT_INLINE F32 max(F32 a, F32 b) { return a > b ? a : b; }
KT_INLINE F32 min(F32 a, F32 b) { return a < b ? a : b; }

template <int kHalf, class Vector, int... kLane>
KT_INLINE Vector zip(Vector a, Vector b, std::integer_sequence<int, kLane...>) {
  constexpr int kCount = sizeof...(kLane);
  return __builtin_shufflevector(a, b, (kLane % 2 * kCount + kHalf * kCount / 2 + kLane / 2)...);
}

// The lanes of the lower or upper half of `a` and of `b`, in turn.
template <int kHalf, class Vector>
KT_INLINE Vector zip(Vector a, Vector b) {
  return zip<kHalf>(a, b, std::make_integer_sequence<int, sizeof a / sizeof a[0]>());
}

// Transposes as many vectors as each has lanes, by perfect shuffles.
template <class Vector, int kCount>
KT_INLINE void transpose(Vector (&rows)[kCount]) {
  KT_UNROLL for (int round = 0; round < __builtin_ctz(kCount); ++round) {
    Vector mixed[kCount];
    KT_UNROLL for (int row = 0; row < kCount / 2; ++row) {
      mixed[2 * row] = zip<0>(rows[row], rows[row + kCount / 2]);
      mixed[2 * row + 1] = zip<1>(rows[row], rows[row + kCount / 2]);
    }
    KT_UNROLL for (int row = 0; row < kCount; ++row) rows[row] = mixed[row];
  }
}

}  // namespace kt::KT_ISA
