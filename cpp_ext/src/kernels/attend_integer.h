// Attention over one segment of an int16 or int8 KV cache. Both matmuls multiply pairs of 16-bit codes, twice as many
// in an instruction as float32 allows. Their sums are exact, so a query's result does not depend on its tile.
#pragma once

#include <type_traits>

#include "kernels/softmax_codes.h"

namespace kt::KT_ISA {

// A register tile is kPairRows queries by this many vectors of positions or values.
constexpr int kPairVectors = 2;
constexpr int kPairColumns = kPairVectors * kLanes;
// The codes in one row of a page of keys or of a block of values: 16 pairs.
constexpr int kLine = 2 * kPageSize;
// The queries that share a pass over the values.
constexpr int kPassQueries = 128;
constexpr int kPagesAhead = 2;

KT_INLINE I32 load_pairs(const int16_t* codes) { return load<I32>(codes); }
KT_INLINE I32 load_pairs(const int8_t* codes) { return widen_pairs(load<U16>(codes)); }

// Calls body(first, rows as a constant) for tiles of nearly equal height that cover `count` queries.
template <int kRows = kPairRows, class Body>
KT_INLINE void for_each_row_tile(int count, const Body& body, int first = 0) {
  while (first < count && ceil_div(count - first, ceil_div(count - first, kRows)) == kRows) {
    body(first, std::integral_constant<int, kRows>());
    first += kRows;
  }
  if constexpr (kRows > 1) {
    if (first < count) for_each_row_tile<kRows - 1>(count, body, first);
  }
}

// The register tile of both matmuls.
template <int kRows, int kVectors>
struct PairTile {
  PairSums sums[kRows][kVectors];

  // Adds the products of each row's pair, left(row), with the vectors' pairs at `offset`.
  template <class Left, class Code>
  KT_INLINE void add(const Left& left, const Code* const (&right)[kVectors], long offset) {
    I32 pairs[kVectors];
    KT_UNROLL for (int vector = 0; vector < kVectors; ++vector) pairs[vector] = load_pairs(right[vector] + offset);
    KT_UNROLL for (int row = 0; row < kRows; ++row) {
      const I32 pair = splat(load<int32_t>(left(row)));
      KT_UNROLL for (int vector = 0; vector < kVectors; ++vector) sums[row][vector].add(pair, pairs[vector]);
    }
  }
};

// One pass: some queries, and the pages that any of them sees.
template <class Code>
class IntegerAttention {
 public:
  static void attend(const Segment& segment, PartialAttention* queries, int count) {
    for (int first = 0; first < count; first += kPassQueries) {
      IntegerAttention(segment, queries + first, count - first < kPassQueries ? count - first : kPassQueries).run();
    }
  }

 private:
  static constexpr bool kIsInt8 = sizeof(Code) == 1;

  IntegerAttention(const Segment& segment, PartialAttention* queries, int count)
      : segment_(segment),
        format_(segment.format),
        queries_(queries),
        count_(count),
        first_page_(queries[0].begin / kPageSize),
        end_page_(ceil_div(queries[count - 1].end, kPageSize)) {}

  // With one scale for a whole value, a tile's weights are rounded while they are in the first-level cache. With
  // several, they are kept, and rounded anew for each group.
  void run() {
    const int groups = format_.value_scales();
    read_value_scales(0);
    for_each_row_tile(count_, [&](int first, auto rows) {
      Scores* scores = scores_ + (groups > 1 ? first : 0);
      first == 0 ? score<rows, true>(queries_, scores) : score<rows, false>(queries_ + first, scores);
      softmax(first, rows, scores);
    });
    for (int group = 0; group < groups; ++group) {
      if (group > 0) {
        read_value_scales(group);
        round_rows(0, count_, scores_);
      }
      const int first = group * format_.value_group();
      weigh_values(first, group + 1 < groups ? first + format_.value_group() : format_.value_stride());
    }
  }

  KT_INLINE static F32 load_scales(const uint16_t* scales) {
    const U16 bits = load<U16>(scales);
    return kIsInt8 ? from_half(bits) : F32(__builtin_convertvector(bits, U32) << 16);
  }

  void read_value_scales(int group) {
    const uint16_t* const* pages = format_.latent ? segment_.key_scales : segment_.value_scales;
    for (int position = first_page_ * kPageSize; position < end_page_ * kPageSize; position += kLanes) {
      const uint16_t* scales = pages[position / kPageSize];
      store(value_scales_ + position, load_scales(scales + group * kPageSize + position % kPageSize));
    }
  }

  // Q K^T. The first tile meets the keys in memory, and spreads the prefetches of what is read next over its work.
  template <int kRows, bool kPrefetches>
  [[gnu::noinline]] void score(const PartialAttention* queries, Scores* scores) const {
    const int16_t* codes[kRows];
    KT_UNROLL for (int row = 0; row < kRows; ++row) codes[row] = static_cast<const int16_t*>(queries[row].query);
    const int size = format_.key_stride(), group_size = format_.key_group(), end = queries[kRows - 1].end;
    for (int first = queries[0].begin & -kPairColumns; first < end; first += kPairColumns) {
      const Code *keys[kPairVectors], *ahead[kPairVectors];
      const uint16_t* scales[kPairVectors];
      KT_UNROLL for (int vector = 0; vector < kPairVectors; ++vector) {
        const unsigned position = first + vector * kLanes, offset = position % kPageSize;
        const int page = nearest_page(position / kPageSize);
        keys[vector] = static_cast<const Code*>(segment_.keys[page]) + 2 * offset;
        scales[vector] = segment_.key_scales[page] + offset;
        ahead[vector] = format_.latent ? later_keys(page) : static_cast<const Code*>(segment_.values[page]);
      }
      for (int begin = 0, group = 0; begin < size; begin += group_size, ++group) {
        PairTile<kRows, kPairVectors> tile;
        for (long index = begin, stop = begin + group_size < size ? begin + group_size : size; index < stop;
             index += 2) {
          if constexpr (kPrefetches) prefetch(ahead, index * kPageSize);
          tile.add([&](int row) KT_INLINE_LAMBDA { return codes[row] + index; }, keys, index * kPageSize);
        }
        KT_UNROLL for (int vector = 0; vector < kPairVectors; ++vector) {
          const F32 key_scales = load_scales(scales[vector] + group * kPageSize) * segment_.scale;
          KT_UNROLL for (int row = 0; row < kRows; ++row) {
            const F32 query_scale = F32(splat(int32_t{codes[row][size + group]}) << 16);
            float* out = scores[row] + first + vector * kLanes;
            const F32 dots = to_float(tile.sums[row][vector].total()) * key_scales;
            store(out, fma(dots, query_scale, group == 0 ? F32{} : load<F32>(out)));
          }
        }
      }
    }
  }

  [[gnu::noinline]] void softmax(int first, int rows, Scores* scores) {
    for (int row = 0; row < rows; ++row) rough_softmax(queries_[first + row], scores[row]);
    round_rows(first, rows, scores);
  }

  void round_rows(int first, int rows, const Scores* weights) {
    constexpr float kLargestSum = kIsInt8 ? kSegmentSize * kLargestCode : kLargestWeightSum;
    for (int query = first; query < first + rows; ++query) {
      weight_scales_[query] =
          round_weights(queries_[query], weights[query - first], value_scales_, kLargestSum, weights_[query]);
    }
  }

  // P V for the values from `first` to `end`, a column of tiles at a time, which stays in the first-level cache.
  void weigh_values(int first, int end) {
    for (; first + kPairColumns <= end; first += kPairColumns) weigh_column<kPairVectors>(first);
    if constexpr (kPairColumns > 16) {
      if (first < end) weigh_column<1>(first);
    }
  }

  template <int kVectors>
  void weigh_column(int first) {
    if (format_.latent) {
      alignas(kCacheLine) int16_t values[kSegmentPages][ceil_div(kVectors * kLanes, 16) * 16 * kPageSize];
      for (int page = first_page_; page < end_page_; ++page) {
        transpose_column<kVectors>(static_cast<const Code*>(segment_.keys[page]), first, values[page]);
      }
      const auto values_at = [&](int page) KT_INLINE_LAMBDA -> const int16_t* { return values[page]; };
      return for_each_row_tile(count_,
                               [&](int row, auto rows) { weigh<rows, kVectors, false>(row, first, values_at); });
    }
    const auto values_at = [&](int page) KT_INLINE_LAMBDA {
      return static_cast<const Code*>(segment_.values[page]) + value_place(0, first);
    };
    for_each_row_tile(count_, [&](int row, auto rows) {
      row == 0 ? weigh<rows, kVectors, true>(row, first, values_at)
               : weigh<rows, kVectors, false>(row, first, values_at);
    });
  }

  template <int kRows, int kVectors, bool kPrefetches, class Values>
  [[gnu::noinline]] void weigh(int first_row, int first, const Values& values_at) const {
    const PartialAttention* queries = queries_ + first_row;
    PairTile<kRows, kVectors> tile;
    for (int page = queries[0].begin / kPageSize, end = queries[kRows - 1].end; page * kPageSize < end; ++page) {
      decltype(values_at(page)) values[kVectors];
      const Code* ahead[kVectors];
      KT_UNROLL for (int vector = 0; vector < kVectors; ++vector) {
        values[vector] = values_at(page) + value_place(0, vector * kLanes);
        ahead[vector] = upcoming(page) + value_place(0, first + vector * kLanes);
      }
      const int16_t* weights = weights_[first_row] + page * kPageSize;
      _Pragma("GCC unroll 1") for (long offset = 0; offset < kPageSize; offset += 2) {
        if constexpr (kPrefetches) prefetch(ahead, offset * kPageSize);
        tile.add([&](int row) KT_INLINE_LAMBDA { return weights + row * kSegmentSize + offset; }, values,
                 offset * kPageSize);
      }
    }
    KT_UNROLL for (int row = 0; row < kRows; ++row) {
      KT_UNROLL for (int vector = 0; vector < kVectors; ++vector) {
        store(queries[row].sums + first + vector * kLanes,
              to_float(tile.sums[row][vector].total()) * weight_scales_[first_row + row]);
      }
    }
  }

  // A latent's values, from its keys. Two values of two positions are 64 bits in either layout, so this transposes such
  // units and then swaps the two codes in the middle of each.
  template <int kVectors>
  KT_INLINE static void transpose_column(const Code* keys, int first, int16_t* values) {
    using Units = uint64_t __attribute__((vector_size(4 * kLanes)));
    KT_UNROLL for (int vector = 0; vector < kVectors; ++vector) {
      for (int offset = 0; offset < kPageSize; offset += kLanes) {
        Units square[kLanes / 2];
        KT_UNROLL for (int line = 0; line < kLanes / 2; ++line) {
          square[line] = Units(load_pairs(keys + (first + vector * kLanes) * kPageSize + line * kLine + 2 * offset));
        }
        transpose(square);
        KT_UNROLL for (int line = 0; line < kLanes / 2; ++line) {
          store(values + value_place(offset + 2 * line, vector * kLanes),
                swap_middles(I16(square[line]), std::make_integer_sequence<int, 2 * kLanes>()));
        }
      }
    }
  }

  template <int... kLane>
  KT_INLINE static I16 swap_middles(I16 x, std::integer_sequence<int, kLane...>) {
    return __builtin_shufflevector(x, x, (kLane / 4 * 4 + kLane % 2 * 2 + kLane / 2 % 2)...);
  }

  template <int kVectors>
  KT_INLINE static void prefetch(const Code* const (&ahead)[kVectors], long offset) {
    KT_UNROLL for (int vector = 0; vector < kVectors; vector += kPageSize / kLanes) {
      __builtin_prefetch(ahead[vector] + offset, 0, 2);
    }
  }

  KT_INLINE int nearest_page(int page) const {
    return page < first_page_ ? first_page_ : page < end_page_ ? page : end_page_ - 1;
  }

  KT_INLINE const Code* upcoming(int page) const {
    return static_cast<const Code*>(segment_.upcoming[page] ? segment_.upcoming[page] : segment_.keys[page]);
  }

  // A latent cache has no values to prefetch, and its next segment may be another thread's. So it looks only a little
  // ahead.
  KT_INLINE const Code* later_keys(int page) const {
    const int later = page + kPagesAhead;
    if (later < end_page_) return static_cast<const Code*>(segment_.keys[later]);
    return upcoming(later < kSegmentPages ? page : nearest_page(later - kSegmentPages));
  }

  const Segment& segment_;
  const KvFormat format_;
  PartialAttention* const queries_;
  const int count_, first_page_, end_page_;
  alignas(kCacheLine) float value_scales_[kSegmentSize];  // of the group that is being weighed
  alignas(kCacheLine) Scores scores_[kPassQueries];
  alignas(kCacheLine) WeightCodes weights_[kPassQueries];
  float weight_scales_[kPassQueries];
};

}  // namespace kt::KT_ISA
