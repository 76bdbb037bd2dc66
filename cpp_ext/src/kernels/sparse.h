// What sparse attention needs beside attend.h: gathering entries into a segment, an indexer's scores, and pooling.
#pragma once

#include "kernels/attend.h"
#include "kernels/attend_integer.h"

namespace kt::KT_ISA {

// Two squares of 8 by 8 are transposed side by side, one in each half of a vector, since shuffles that stay within a
// half are the cheap ones.
inline void transpose_keys(const void* const* units, int key_size, void* out) {
  const Half* rows[kPageSize];
  for (int row = 0; row < kPageSize; ++row) rows[row] = static_cast<const Half*>(units[row]);
  Half* const keys = static_cast<Half*>(out);
  using Eight = Half __attribute__((vector_size(16)));
  using Sixteen = Half __attribute__((vector_size(32)));
  int index = 0;
  for (; index + 8 <= key_size; index += 8) {
    Sixteen lines[8];
    KT_UNROLL for (int line = 0; line < 8; ++line) {
      lines[line] = __builtin_shufflevector(load<Eight>(rows[line] + index), load<Eight>(rows[line + 8] + index), 0, 1,
                                            2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
    }
    KT_UNROLL for (int round = 0; round < 3; ++round) {
      Sixteen mixed[8];
      KT_UNROLL for (int line = 0; line < 4; ++line) {
        const Sixteen a = lines[line], b = lines[line + 4];
        mixed[2 * line] = __builtin_shufflevector(a, b, 0, 16, 1, 17, 2, 18, 3, 19, 8, 24, 9, 25, 10, 26, 11, 27);
        mixed[2 * line + 1] = __builtin_shufflevector(a, b, 4, 20, 5, 21, 6, 22, 7, 23, 12, 28, 13, 29, 14, 30, 15, 31);
      }
      KT_UNROLL for (int line = 0; line < 8; ++line) lines[line] = mixed[line];
    }
    KT_UNROLL for (int line = 0; line < 8; ++line) store(keys + (index + line) * kPageSize, lines[line]);
  }
  for (; index < key_size; ++index) {
    for (int row = 0; row < kPageSize; ++row) store(keys + index * kPageSize + row, load<Half>(rows[row] + index));
  }
}

inline void transpose_pairs(const void* const* rows, int pairs, void* out) {
  const auto from = [&](int row, int pair) { return static_cast<const int32_t*>(rows[row]) + pair; };
  const auto to = [&](int row, int pair) { return static_cast<int32_t*>(out) + pair * kPageSize + row; };
  int pair = 0;
  for (; pair + kLanes <= pairs; pair += kLanes) {
    for (int row = 0; row < kPageSize; row += kLanes) {
      I32 square[kLanes];
      KT_UNROLL for (int line = 0; line < kLanes; ++line) square[line] = load<I32>(from(row + line, pair));
      transpose(square);
      KT_UNROLL for (int line = 0; line < kLanes; ++line) store(to(row, pair + line), square[line]);
    }
  }
  for (; pair < pairs; ++pair) {
    for (int row = 0; row < kPageSize; ++row) store(to(row, pair), load<int32_t>(from(row, pair)));
  }
}

template <class Code>
void interleave_codes(const void* const* rows, int size, Code* out) {
  typedef Code Codes __attribute__((vector_size(16)));
  constexpr int kCount = sizeof(Codes) / sizeof(Code);
  for (int row = 0; row < kPageSize; row += 2) {
    const Code *even = static_cast<const Code*>(rows[row]), *odd = static_cast<const Code*>(rows[row + 1]);
    int index = 0;
    for (; index + kCount <= size; index += kCount) {
      const Codes a = load<Codes>(even + index), b = load<Codes>(odd + index);
      store(out + value_place(row, index), zip<0>(a, b));
      store(out + value_place(row, index) + kCount, zip<1>(a, b));
    }
    for (; index < size; ++index) {
      out[value_place(row, index)] = even[index];
      out[value_place(row + 1, index)] = odd[index];
    }
  }
}

inline void interleave_values(const void* const* rows, const KvFormat& format, void* values) {
  if (format.type == KvType::kInt8) return interleave_codes(rows, format.value_size, static_cast<int8_t*>(values));
  interleave_codes(rows, format.value_size, static_cast<int16_t*>(values));
}

template <int kRows>
void score_tile(const Segment& segment, const PartialAttention* queries, int rows, Scores* scores) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return score_tile<kRows - 1>(segment, queries, rows, scores);
  }
  score_keys<kRows>(segment, queries, scores);
}

inline void score(const Segment& segment, const PartialAttention* queries, int count, float* scores) {
  for (int first = 0; first < count; first += kAttentionRows) {
    score_tile<kAttentionRows>(segment, queries + first, count - first, reinterpret_cast<Scores*>(scores) + first);
  }
}

inline void sum_relu(const float* scores, const float* weights, int heads, int count, float* out) {
  for (int first = 0; first < count; first += kPositionTile) {
    F32 sums[kAttentionVectors] = {};
    for (int head = 0; head < heads; ++head) {
      const F32 weight = splat(weights ? weights[head] : 1.0f);
      KT_UNROLL for (int vector = 0; vector < kAttentionVectors; ++vector) {
        const F32 dots = load<F32>(scores + head * kSegmentSize + first + vector * kLanes);
        sums[vector] = fma(max(F32{}, dots), weight, sums[vector]);
      }
    }
    KT_UNROLL for (int vector = 0; vector < kAttentionVectors; ++vector) {
      store(out + first + vector * kLanes, sums[vector]);
    }
  }
}

inline void pool(const PooledToken* tokens, int count, int size, float* out) {
  for_each_vector(size, [&](int index, int lanes) KT_INLINE_LAMBDA {
    const auto gates = [&](int token) KT_INLINE_LAMBDA {
      if (!tokens[token].gates) return F32{};
      return from_half(load_lanes<U16>(tokens[token].gates + index, lanes)) +
             load_lanes(tokens[token].bias + index, lanes);
    };
    F32 peak = gates(0), sum = {}, total = {};
    for (int token = 1; token < count; ++token) peak = max(gates(token), peak);
    for (int token = 0; token < count; ++token) {
      const F32 weight = exp(gates(token) - peak);
      sum = fma(weight, from_half(load_lanes<U16>(tokens[token].values + index, lanes)), sum);
      total += weight;
    }
    store_lanes(out + index, sum / total, lanes);
  });
}

}  // namespace kt::KT_ISA
