// The softmax of integer attention: from one query's scores over a segment to the int16 weights that P V multiplies.
#pragma once

#include "kernels/attend.h"

namespace kt::KT_ISA {

using WeightCodes = int16_t[kSegmentSize];

// Calls body(first, keep) for each vector that has a position in the query's [begin, end). keep(x, other) is x in those
// positions' lanes and `other` in the rest, whose slots may hold anything.
template <class Body>
KT_INLINE void for_each_seen(const PartialAttention& query, const Body& body) {
  const int begin = query.begin, end = query.end;
  const auto edge = [&](int first) KT_INLINE_LAMBDA {
    I32 lanes;
    KT_UNROLL for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
    // As an unsigned offset, a position before `begin` is huge, so one comparison checks both ends.
    const I32 is_seen = U32(lanes + (first - begin)) < uint32_t(end - begin);
    body(first, [&](F32 x, F32 other) KT_INLINE_LAMBDA { return is_seen ? x : other; });
  };
  int first = begin & -kLanes;
  if (first < begin) edge(first), first += kLanes;
  for (; first + kLanes <= end; first += kLanes) body(first, [](F32 x, F32) KT_INLINE_LAMBDA { return x; });
  if (first < end) edge(first);
}

// Within 4e-6 of exp(x) for x up to 0, which is less than a weight is then rounded by. It stops at exp(-40), so that no
// product with it is a denormal. A NaN stays a NaN.
KT_INLINE F32 rough_exp(F32 x) {
  constexpr float kLog2E = 1.44269504f, kBiasedRounder = kRounder + 127;
  x = max(splat(-40.0f), x);
  const F32 shifted = fma(x, splat(kLog2E), splat(kBiasedRounder));
  const F32 rest = fma(x, splat(kLog2E), kBiasedRounder - shifted);
  F32 series = splat(0.00958285345f);
  KT_UNROLL for (float term : {0.0559064276f, 0.240240986f, 0.693124193f, 1.0f}) series =
      fma(series, rest, splat(term));
  return series * F32(U32(shifted) << 23);
}

// Replaces the scores in the query's [begin, end) with softmax weights, which are not yet normalised.
KT_INLINE void rough_softmax(PartialAttention& query, float* scores) {
  F32 maxima = splat(scores[query.begin]), totals = {};
  for_each_seen(query, [&](int first, auto keep)
                           KT_INLINE_LAMBDA { maxima = max(keep(load<F32>(scores + first), maxima), maxima); });
  const float max_score = max_lanes(maxima);
  for_each_seen(query, [&](int first, auto keep) KT_INLINE_LAMBDA {
    const F32 weights = keep(rough_exp(load<F32>(scores + first) - max_score), F32{});
    store(scores + first, weights);
    totals += weights;
  });
  query.max_score = max_score;
  query.sum_exp = sum_lanes(totals);
}

// Rounds each weight times its value's scale to a code, and returns the codes' scale. A position that the query does
// not see gets zero, which masks it, since no code of a value is a NaN.
KT_INLINE float round_weights(const PartialAttention& query, const float* weights, const float* value_scales,
                              float largest_sum, int16_t* codes) {
  const auto scaled = [&](int first, auto keep) KT_INLINE_LAMBDA {
    return keep(load<F32>(weights + first) * load<F32>(value_scales + first), F32{});
  };
  F32 peaks = {}, totals = {};
  for_each_seen(query, [&](int first, auto keep) KT_INLINE_LAMBDA {
    peaks = max(scaled(first, keep), peaks);
    totals += scaled(first, keep);
  });
  const float by_peak = max_lanes(peaks) * (1.0f / kLargestCode), by_sum = sum_lanes(totals) * (1 / largest_sum);
  const float scale = by_peak > by_sum ? by_peak : by_sum, factor = scale > 1e-35f ? 1 / scale : 0;
  if (query.end - query.begin < kSegmentSize) {
    KT_UNROLL for (int first = 0; first < kSegmentSize; first += 2 * kLanes) store(codes + first, I32{});
  }
  for_each_seen(query, [&](int first, auto keep)
                           KT_INLINE_LAMBDA { store(codes + first, round_to_int16(scaled(first, keep), factor)); });
  return scale;
}

}  // namespace kt::KT_ISA
