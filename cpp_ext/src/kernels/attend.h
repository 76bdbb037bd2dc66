// Attention over one segment of a float16 KV cache. In Q K^T a lane is a position, and in P V it is one element of the
// value. So neither matmul sums across lanes, and a query's arithmetic is the same however many queries share its tile.
#pragma once

#include "kernels/elementwise.h"
#include "runtime/arithmetic.h"

namespace kt::KT_ISA {

constexpr int kPositionTile = kAttentionVectors * kLanes;
static_assert(kSegmentSize % kPositionTile == 0);

using Scores = float[kSegmentSize];

// Q K^T for kRows queries. Cache slots that no query attends to may hold anything, and so may their scores.
template <int kRows>
KT_INLINE void score_keys(const Segment& segment, const PartialAttention* queries, Scores* scores) {
  const int begin = queries[0].begin, end = queries[kRows - 1].end;
  const int first_page = begin / kPageSize, last_page = (end - 1) / kPageSize;
  const auto keys_at = [&](int position) {
    const int page = position / kPageSize;
    const void* keys = segment.keys[page < first_page ? first_page : page < last_page ? page : last_page];
    return static_cast<const Half*>(keys) + position % kPageSize;
  };
  for (int first = begin - begin % kPositionTile; first < end; first += kPositionTile) {
    const Half *keys[kAttentionVectors], *upcoming[kAttentionVectors];
    KT_UNROLL for (int vector = 0; vector < kAttentionVectors; ++vector) {
      keys[vector] = keys_at(first + vector * kLanes);
      upcoming[vector] = keys_at(first + kPositionTile + vector * kLanes);
    }
    F32 sums[kRows][kAttentionVectors] = {};
    for (int index = 0; index < segment.format.key_size; ++index) {
      F32 key[kAttentionVectors];
      KT_UNROLL for (int vector = 0; vector < kAttentionVectors; ++vector) {
        key[vector] = from_half(load<U16>(keys[vector] + index * kPageSize));
        // A tile of few queries comes from a decode step, which is bound by memory, so it prefetches.
        if constexpr (kRows < kAttentionRows) __builtin_prefetch(upcoming[vector] + index * kPageSize);
      }
      KT_UNROLL for (int row = 0; row < kRows; ++row) {
        const F32 query = splat(static_cast<const float*>(queries[row].query)[index]);
        KT_UNROLL for (int vector = 0; vector < kAttentionVectors; ++vector) {
          sums[row][vector] = fma(query, key[vector], sums[row][vector]);
        }
      }
    }
    KT_UNROLL for (int row = 0; row < kRows; ++row) {
      KT_UNROLL for (int vector = 0; vector < kAttentionVectors; ++vector) {
        store(scores[row] + first + vector * kLanes, sums[row][vector] * segment.scale);
      }
    }
  }
}

// Replaces the scores in the query's [begin, end) with softmax weights, which are not yet normalised.
inline void softmax_weights(PartialAttention& query, float* scores) {
  I32 lanes;
  KT_UNROLL for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
  const int begin = query.begin, end = query.end, aligned = begin - begin % kLanes;
  // As an unsigned offset, a position before `begin` is huge, so one comparison checks both ends.
  const auto is_seen = [&](int first) KT_INLINE_LAMBDA { return U32(lanes + (first - begin)) < uint32_t(end - begin); };

  F32 maxima = splat(scores[begin]);
  for (int first = aligned; first < end; first += kLanes) {
    maxima = is_seen(first) ? max(load<F32>(scores + first), maxima) : maxima;
  }
  const float max_score = max_lanes(maxima);

  F32 totals = {};
  for (int first = aligned; first < end; first += kLanes) {
    const F32 weights = is_seen(first) ? exp(load<F32>(scores + first) - max_score) : F32{};
    store(scores + first, weights);
    totals += weights;
  }
  query.max_score = max_score;
  query.sum_exp = sum_lanes(totals);
}

// P V for kRows queries, over kVectors vectors of the value from `first_value` on.
template <int kRows, int kVectors>
KT_INLINE void weigh_values(const Segment& segment, const PartialAttention* queries, const Scores* weights,
                            int first_value) {
  F32 sums[kRows][kVectors] = {};
  const auto add = [&](const Half* values, int position, bool all_see_it) KT_INLINE_LAMBDA {
    F32 value[kVectors];
    KT_UNROLL for (int vector = 0; vector < kVectors; ++vector) value[vector] =
        from_half(load<U16>(values + vector * kLanes));
    KT_UNROLL for (int row = 0; row < kRows; ++row) {
      // A masked position is skipped rather than given a weight of zero, because its slot may hold a NaN.
      if (!all_see_it && (position < queries[row].begin || position >= queries[row].end)) continue;
      const F32 weight = splat(weights[row][position]);
      KT_UNROLL for (int vector = 0; vector < kVectors; ++vector) sums[row][vector] =
          fma(weight, value[vector], sums[row][vector]);
    }
  };

  const auto values_at = [&](int page, int position) KT_INLINE_LAMBDA {
    return static_cast<const Half*>(segment.values[page]) + position % kPageSize * segment.value_pitch + first_value;
  };

  // Positions go in order: those that only the earlier queries see, those that all do, and then the later queries'.
  const int shared_end = queries[0].end, last_page = (shared_end - 1) / kPageSize;
  int position = queries[0].begin;
  for (; position < queries[kRows - 1].begin; ++position)
    add(values_at(position / kPageSize, position), position, false);
  while (position < shared_end) {
    const int page = position / kPageSize, end = page < last_page ? (page + 1) * kPageSize : shared_end;
    const Half* values = values_at(page, position);
    const Half* upcoming = values_at(page + 2 < last_page ? page + 2 : last_page, position);
    for (; position < end; ++position) {
      if constexpr (kRows < kAttentionRows) {
        KT_UNROLL for (int line = 0; line < kVectors * kLanes; line += kCacheLine / sizeof(Half))
            __builtin_prefetch(upcoming + line);
      }
      add(values, position, true);
      values += segment.value_pitch;
      upcoming += segment.value_pitch;
    }
  }
  for (; position < queries[kRows - 1].end; ++position) add(values_at(position / kPageSize, position), position, false);
  KT_UNROLL for (int row = 0; row < kRows; ++row) {
    KT_UNROLL for (int vector = 0; vector < kVectors; ++vector) {
      store(queries[row].sums + first_value + vector * kLanes, sums[row][vector]);
    }
  }
}

template <int kRows>
void attend_tile(const Segment& segment, PartialAttention* queries, int rows) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return attend_tile<kRows - 1>(segment, queries, rows);
  }
  alignas(kCacheLine) Scores scores[kRows];
  score_keys<kRows>(segment, queries, scores);
  for (int row = 0; row < kRows; ++row) softmax_weights(queries[row], scores[row]);
  const int value_stride = segment.format.value_stride();
  int first = 0;
  for (; first + kAttentionVectors * kLanes <= value_stride; first += kAttentionVectors * kLanes) {
    weigh_values<kRows, kAttentionVectors>(segment, queries, scores, first);
  }
  for (; first < value_stride; first += kLanes) weigh_values<kRows, 1>(segment, queries, scores, first);
}

inline void attend_float16(const Segment& segment, PartialAttention* queries, int count) {
  for (int first = 0; first < count; first += kAttentionRows) {
    attend_tile<kAttentionRows>(segment, queries + first, count - first);
  }
}

// An MLA cache stores only keys, whose leading part is the value. This turns that part of a page from the keys' layout
// into the values'. `value_size` is a multiple of 16.
inline void transpose_page(const Half* keys, int value_size, Half* values) {
  using Row = Half __attribute__((vector_size(16)));
  for (int value = 0; value < value_size; value += 8) {
    for (int position = 0; position < kPageSize; position += 8) {
      Row rows[8];
      KT_UNROLL for (int row = 0; row < 8; ++row) rows[row] = load<Row>(keys + (value + row) * kPageSize + position);
      transpose(rows);
      KT_UNROLL for (int row = 0; row < 8; ++row) store(values + (position + row) * value_size + value, rows[row]);
    }
  }
}

}  // namespace kt::KT_ISA
