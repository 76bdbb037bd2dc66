// Kernels that pass once over a row.
#pragma once

#include <cmath>

namespace kt::KT_ISA {

// Folds the upper half of the lanes onto the lower until one is left.
template <class Vector, class Combine>
KT_INLINE auto reduce(Vector x, Combine combine) {
  KT_UNROLL for (int half = kLanes / 2; half > 0; half /= 2) {
    Vector partner;
    KT_UNROLL for (int lane = 0; lane < kLanes; ++lane) partner[lane] = x[lane ^ half];
    x = combine(x, partner);
  }
  return x[0];
}

template <class Vector>
KT_INLINE auto sum_lanes(Vector x) {
  return reduce(x, [](Vector a, Vector b) { return a + b; });
}

template <class Vector>
KT_INLINE auto max_lanes(Vector x) {
  return reduce(x, [](Vector a, Vector b) { return a > b ? a : b; });
}

// The first `lanes` values. The other lanes are zero.
template <class Vector = F32, class T>
KT_INLINE Vector load_lanes(const T* from, int lanes) {
  if (lanes == kLanes) return load<Vector>(from);
  Vector x = {};
  std::memcpy(&x, from, lanes * sizeof(T));
  return x;
}

template <class Vector, class T>
KT_INLINE void store_lanes(T* to, Vector x, int lanes) {
  if (lanes == kLanes) return store(to, x);
  std::memcpy(to, &x, lanes * sizeof(T));
}

// Calls body(index, lanes) for the whole vectors of a row, and then for what is left.
template <class Body>
KT_INLINE void for_each_vector(int count, const Body& body) {
  int index = 0;
  for (; index + kLanes <= count; index += kLanes) body(index, kLanes);
  if (index < count) body(index, count % kLanes);
}

// Adding this rounds a small float to an integer, and leaves that integer in the sum's low bits.
constexpr float kRounder = 0x1.8p23f;

// Within 3e-7 of exp(x) between -87 and 88, where it saturates. A NaN stays a NaN.
KT_INLINE F32 exp(F32 x) {
  x = min(splat(88.0f), max(splat(-87.0f), x));
  const F32 shifted = fma(x, splat(1.44269504f), splat(kRounder)), power = shifted - kRounder;
  const F32 rest = fma(power, splat(2.12194440e-4f), fma(power, splat(-0.693359375f), x));  // ln 2, in two parts
  F32 series = splat(1.0f / 720);
  KT_UNROLL for (float term : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
    series = fma(series, rest, splat(term));
  }
  return series * F32((U32(shifted) + 127) << 23);
}

KT_INLINE F32 times_sigmoid(F32 x, F32 gates) { return x / (1.0f + exp(-gates)); }

// Fills in the group's `negated_sums` and `centring`. In `sums`, each lane has the sum of its values in the group's
// first half, plus 2^16 times that in the second.
KT_INLINE void record_sums(U32 sums, ActivationGroup& group) {
  U32 is_odd_pair;
  KT_UNROLL for (int lane = 0; lane < kLanes; ++lane) is_odd_pair[lane] = lane & 2 ? ~0u : 0;
  const uint32_t all = sum_lanes(sums), odd_pairs = sum_lanes(sums & is_odd_pair);
  const auto of_half = [](uint32_t both, int half) { return int16_t(half == 0 ? both : (both + 0x8000) >> 16); };
  KT_UNROLL for (int half = 0; half < 2; ++half) {
    group.negated_sums[half] = -of_half(all, half);
    group.centring[half][0] = -32 * of_half(all - odd_pairs, half);
    group.centring[half][1] = -32 * of_half(odd_pairs, half);
  }
  group.negated_sums[2] = group.negated_sums[0] + group.negated_sums[1];
}

inline void quantise(const float* x, int groups, ActivationGroup* out) {
  for (; groups > 0; --groups, x += kGroupSize, ++out) {
    // Magnitudes compare as integers, which lets a NaN win and reach the scale.
    I32 peaks = {};
    KT_UNROLL for (int index = 0; index < kGroupSize; index += kLanes) {
      const I32 magnitudes = load<I32>(x + index) & 0x7fffffff;
      peaks = magnitudes > peaks ? magnitudes : peaks;
    }
    const float peak = __builtin_bit_cast(float, max_lanes(peaks));
    const float inverse = peak > 1e-30f ? 127.0f / peak : 0.0f;

    U32 sums = {};  // the second half's sum rides in the upper 16 bits
    KT_UNROLL for (int index = 0; index < kGroupSize; index += kLanes) {
      const U32 rounded = U32(fma(load<F32>(x + index), splat(inverse), splat(kRounder))) - U32(splat(kRounder));
      store(out->values + index, narrow(I32(rounded)));
      sums += rounded << (index / 16 * 16);
    }
    out->scale = peak / 127.0f;
    record_sums(sums, *out);
  }
}

inline void swiglu(float* gate, const float* up, int count) {
  for (int index = 0; index < count; index += kLanes) {
    const F32 x = load<F32>(gate + index);
    store(gate + index, times_sigmoid(x, x) * load<F32>(up + index));
  }
}

// (1 + tanh(y)) / 2 is sigmoid(2 y), so the constants are twice sqrt(2 / pi), and that times 0.044715.
inline void geglu(float* gate, const float* up, int count) {
  for (int index = 0; index < count; index += kLanes) {
    const F32 x = load<F32>(gate + index);
    store(gate + index,
          times_sigmoid(x, x * fma(x * x, splat(0.0713548163f), splat(1.59576912f))) * load<F32>(up + index));
  }
}

inline void clamped_swiglu(float* gate, const float* up, int count, Clamp clamp) {
  const F32 limit = splat(clamp.limit);  // first in each comparison, so that a NaN gets through
  for (int index = 0; index < count; index += kLanes) {
    const F32 x = min(limit, load<F32>(gate + index)), linear = min(limit, max(-limit, load<F32>(up + index)));
    store(gate + index, times_sigmoid(x, x * clamp.sharpness) * (linear + clamp.up_offset));
  }
}

inline void gate(const float* x, const float* gates, bool is_silu, int count, float* out) {
  for_each_vector(count, [&](int index, int lanes) KT_INLINE_LAMBDA {
    const F32 by = load_lanes(gates + index, lanes), gated = times_sigmoid(load_lanes(x + index, lanes), by);
    store_lanes(out + index, is_silu ? gated * by : gated, lanes);
  });
}

KT_INLINE F32 apply(Function function, F32 x) {
  switch (function) {
    case Function::kSigmoid:
      return times_sigmoid(splat(1.0f), x);
    case Function::kSilu:
      return times_sigmoid(x, x);
    case Function::kTanh:
      return times_sigmoid(splat(2.0f), x + x) - 1.0f;
    case Function::kExp:
      return exp(x);
    default:
      return x;
  }
}

inline void activate(const float* x, Function function, float inner, float outer, int count, float* out) {
  for_each_vector(count, [&](int index, int lanes) KT_INLINE_LAMBDA {
    store_lanes(out + index, apply(function, load_lanes(x + index, lanes) * inner) * outer, lanes);
  });
}

inline void weighted_sum(const WeightedRow* terms, int count, int size, float* out) {
  for_each_vector(size, [&](int index, int lanes) KT_INLINE_LAMBDA {
    F32 sum = {};
    for (int term = 0; term < count; ++term) {
      sum = fma(load_lanes(terms[term].values + index, lanes), splat(terms[term].weight), sum);
    }
    store_lanes(out + index, sum, lanes);
  });
}

KT_INLINE float dot_floats(const float* x, const float* y, int count) {
  F32 sums = {};
  int index = 0;
  for (; index + kLanes <= count; index += kLanes) sums = fma(load<F32>(x + index), load<F32>(y + index), sums);
  float total = sum_lanes(sums);
  for (; index < count; ++index) total += x[index] * y[index];
  return total;
}

inline void rms_norm(const float* x, const float* weight, int count, float epsilon, float* out) {
  const float scale = 1.0f / std::sqrt(dot_floats(x, x, count) / count + epsilon);
  for (int index = 0; index < count; ++index) out[index] = x[index] * scale * weight[index];
}

inline void axpby(const float* x, float x_scale, const float* y, float y_scale, int count, float* out) {
  int index = 0;
  for (; index + kLanes <= count; index += kLanes) {
    store(out + index, fma(load<F32>(y + index), splat(y_scale), load<F32>(x + index) * x_scale));
  }
  for (; index < count; ++index) out[index] = x[index] * x_scale + y[index] * y_scale;
}

inline void to_halves(const float* x, int count, Half* out) {
  const auto convert = [](F32 values) { return to_half(min(splat(65504.0f), max(splat(-65504.0f), values))); };
  int index = 0;
  for (; index + kLanes <= count; index += kLanes) store(out + index, convert(load<F32>(x + index)));
  for (; index < count; ++index) out[index] = convert(splat(x[index]))[0];
}

// The low 16 bits of each lane, once it is scaled and rounded.
KT_INLINE U16 round_to_int16(F32 x, float factor) {
  return __builtin_convertvector(U32(fma(x, splat(factor), splat(kRounder))), U16);
}

// The scale is rounded up to a bfloat16 first, so that the codes stay within their bounds. A NaN reaches it.
inline uint16_t to_int16(const float* x, int count, int largest, int16_t* codes) {
  F32 peaks = {}, squares = {};
  for_each_vector(count, [&](int index, int lanes) KT_INLINE_LAMBDA {
    const F32 values = load_lanes(x + index, lanes);
    peaks = max(F32(I32(values) & 0x7fffffff), peaks);
    squares = fma(values, values, squares);
  });
  const float by_peak = max_lanes(peaks) / largest, by_norm = std::sqrt(sum_lanes(squares)) / kLargestNorm;
  const float least = by_peak > by_norm ? by_peak : by_norm;
  const uint32_t bits = least < 1e30f ? (__builtin_bit_cast(uint32_t, least) + 0xffff) & 0xffff0000 : 0x7fc00000;
  // Below this the squares may have underflowed, and so the norm is not known.
  const float factor = least > 1e-20f ? 1 / __builtin_bit_cast(float, bits) : 0;
  for_each_vector(count, [&](int index, int lanes) KT_INLINE_LAMBDA {
    store_lanes(codes + index, round_to_int16(load_lanes(x + index, lanes), factor), lanes);
  });
  return bits >> 16;
}

}  // namespace kt::KT_ISA
