// How the KV cache holds keys and values, and the part of it that one call of an attention kernel reads.
#pragma once

#include <cstdint>

#include "runtime/arithmetic.h"

namespace kt {

// The tokens in one page (vLLM's block) of the KV cache.
constexpr int kPageSize = 16;
// Attention is summed within segments that start at multiples of this, and the segments are merged in order.
constexpr int kSegmentSize = 256;
constexpr int kSegmentPages = kSegmentSize / kPageSize;
constexpr int kMaxHeadSize = 1024;

// An integer cache holds codes, and a 16-bit scale for each group of a token's head: a float16 for int8, and a bfloat16
// for int16. No scale is shared between tokens, so no token's rounding depends on another.
enum class KvType { kFloat16, kInt8, kInt16 };

// Products of int16 codes are summed in 32 bits. For Q K^T, no group of a query or a key is longer than kLargestNorm,
// which bounds their dot product (Cauchy-Schwarz). For P V, a value's codes are at most kLargestValueCode and a
// segment's weights add up to at most kLargestWeightSum. Both leave room for each code to be rounded up.
constexpr float kLargestNorm = 46000;
constexpr int kLargestCode = 32767, kLargestValueCode = 8191, kLargestWeightSum = 262000;

// One head of a cache.
struct KvFormat {
  KvType type;
  int key_size, value_size;
  bool latent;  // for MLA (multi-head latent attention): a value is the start of its key, and is not stored again

  constexpr bool is_integer() const { return type != KvType::kFloat16; }
  constexpr int code_bytes() const { return type == KvType::kInt8 ? 1 : 2; }
  constexpr int key_stride() const { return is_integer() ? round_up(key_size, 2) : key_size; }
  constexpr int value_stride() const { return round_up(value_size, 16); }

  // The values that share a scale. MLA's RoPE part can be far larger than its latent, so it never shares the latent's.
  constexpr int value_group() const { return type == KvType::kInt8 ? 32 : value_stride(); }
  constexpr int key_group() const { return type == KvType::kInt8 || latent ? value_group() : key_stride(); }
  constexpr int key_scales() const { return is_integer() ? ceil_div(key_size, key_group()) : 0; }
  constexpr int value_scales() const { return is_integer() && value_size ? ceil_div(value_size, value_group()) : 0; }
};

// One KV head's pages for one segment of positions.
//
// | A page's | In float16                | In an integer cache                       |
// | keys     | [key_size][kPageSize]     | [key_stride / 2][kPageSize][2]            |
// | values   | [kPageSize][value_pitch]  | [value_stride / 16][kPageSize / 2][16][2] |
// | scales   |                           | [group][kPageSize]                        |
//
// The pairs are what an integer dot product sums: two values of one key, or two positions of one value. An integer
// latent cache has no pages of values or of their scales, since the kernel makes them from the keys.
struct Segment {
  KvFormat format;
  const void* keys[kSegmentPages];
  const void* values[kSegmentPages];
  const uint16_t* key_scales[kSegmentPages];
  const uint16_t* value_scales[kSegmentPages];
  const void* upcoming[kSegmentPages];  // the next segment's keys, or null; only ever prefetched
  int value_pitch;
  float scale;
};

// Where an integer page has one value of the position at this offset.
constexpr int value_place(int offset, int index) {
  return index / 16 * 16 * kPageSize + offset / 2 * 32 + index % 16 * 2 + offset % 2;
}

// One query's attention over one segment, as in online softmax. Each position's weight is exp(score - max_score).
// `sums` is the weighted sum of the values, not yet divided by `sum_exp`, the sum of the weights.
struct PartialAttention {
  const void* query;  // floats; for an integer cache, key_stride int16 codes and then a bfloat16 scale for each group
  int begin, end;     // the segment's positions that it attends to; at least one
  float max_score;
  float sum_exp;
  float* sums;  // [value_stride]
};

}  // namespace kt
