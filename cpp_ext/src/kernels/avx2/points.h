// The grid formats (IQ1, IQ2 and IQ3) on AVX2, where a gather costs more than a separate load for each lane.
//
// A point is one entry of the grid, and loading it gives eight weights of one row (four in IQ3). So a vector here is
// not one lane for each row, but a "span": eight weights of four rows. Those are rows 0, 1, 4 and 5 of the panel on
// side 0, and the others on side 1. The GEMV works on spans directly, and the staged matmul converts them to tiles.
#pragma once

#include "kernels/formats/grids.h"
#include "kernels/matmul.h"

namespace kt::KT_ISA {

template <class Unpacker>
concept HasGrid = Block<Unpacker>::kFormat.has_grid();

// Each row's lane twice, to go with a span.
KT_INLINE __m256i on_side(U32 lanes, int side) {
  const auto both = __m256i(lanes);
  return side == 0 ? _mm256_unpacklo_epi32(both, both) : _mm256_unpackhi_epi32(both, both);
}

// Back to a lane for each row, from the first or the second half of its eight bytes.
KT_INLINE U32 first_halves(const __m256i (&sides)[2]) {
  return U32(_mm256_shuffle_ps(__m256(sides[0]), __m256(sides[1]), 0x88));
}
KT_INLINE U32 second_halves(const __m256i (&sides)[2]) {
  return U32(_mm256_shuffle_ps(__m256(sides[0]), __m256(sides[1]), 0xdd));
}

// A tile whose indices are in memory, where scalar loads can reach them.
template <class Unpacker>
struct PointTile {
  using Points = typename Unpacker::Points;
  using Tile = typename Unpacker::Tile;
  static constexpr int kParts = Tile::kPartCount;
  static constexpr bool kSigned = requires(Points points) { points.signs; };

  const Points& points;

  // The address of the point that holds this weight of this row.
  KT_INLINE const uint8_t* locate(int row, int weight) const {
    const int point = weight / Points::kWeights;
    const auto* pairs = reinterpret_cast<const std::byte*>(&points.indices[point / 4].pairs[point % 2]);
    return grids[Block<Unpacker>::kIndex].magnitudes +
           size_t{Points::kWeights} * load<uint16_t>(pairs + 4 * row + (point & 2));
  }

  // A blend can take its operand from memory, so a point gets to its place in one instruction.
  template <int kByte>
  KT_INLINE __m256i with_points(__m256i loaded, int span, int side) const {
    if constexpr (kByte == 32) {
      return loaded;
    } else {
      constexpr int kLanesTaken = (Points::kWeights == 8 ? 3 : 1) << kByte / 4;
      const uint8_t* point = locate(2 * side + kByte / 16 * 4 + kByte / 8 % 2, 8 * span + kByte % 8);
      loaded = _mm256_blend_epi32(loaded, load<__m256i>(point - kByte), kLanesTaken);
      return with_points<kByte + Points::kWeights>(loaded, span, side);
    }
  }

  KT_INLINE __m256i magnitudes(int span, int side) const {
    const uint8_t* first = locate(2 * side, 8 * span);
    if constexpr (Points::kWeights == 4) {
      return with_points<4>(_mm256_set1_epi32(load<int32_t>(first)), span, side);
    } else {  // narrow loads never straddle two cache lines
      const auto* second = reinterpret_cast<const __m64*>(locate(2 * side + 1, 8 * span));
      const __m128 low = _mm_loadh_pi(_mm_castsi128_ps(_mm_loadu_si64(first)), second);
      return with_points<16>(_mm256_castsi128_si256(_mm_castps_si128(low)), span, side);
    }
  }

  KT_INLINE __m256i with_signs(__m256i bytes, int span, int side) const {
    constexpr int64_t kEveryByte = 0x0101010101010101;
    const int64_t even = kEveryByte * (8 * side + span), odd = even + 4 * kEveryByte;
    const __m256i signs = _mm256_shuffle_epi8(__m256i(points.signs), _mm256_setr_epi64x(even, odd, even, odd));
    const __m256i own_bit = signs & _mm256_set1_epi64x(0x8040201008040201);
    // The sum is negative if the bit is set, and otherwise above zero.
    return _mm256_sign_epi8(bytes, _mm256_add_epi8(own_bit, _mm256_set1_epi64x(0x01406070787c7e7f)));
  }

  KT_INLINE __m256i codes(int span, int side) const {
    if constexpr (kSigned) {
      return _mm256_add_epi8(with_signs(magnitudes(span, side), span, side), _mm256_set1_epi8(Tile::kZeroCode));
    } else {
      const U32 lowest = kIq1Codes[0] * 0x01010101 - (points.downwards[kParts == 1 ? 0 : span] & 0x02020202);
      return _mm256_add_epi8(magnitudes(span, side), on_side(lowest, side));
    }
  }

  KT_INLINE void unpack(Tile& tile) const {
    KT_UNROLL for (int span = 0; span < 4; ++span) {
      const __m256i sides[] = {codes(span, 0), codes(span, 1)};
      tile.codes[2 * span] = first_halves(sides);
      tile.codes[2 * span + 1] = second_halves(sides);
    }
    KT_UNROLL for (int part = 0; part < kParts; ++part) tile.scales[part] = points.scales[part];
  }

  // The products of weights and activations, added in pairs to 16 bits. For IQ1 the weights are too large by `missing`.
  KT_INLINE __m256i products(int span, int side, const ActivationGroup& x) const {
    const __m256i values = _mm256_set1_epi64x(load<int64_t>(x.values + 8 * span));
    if constexpr (kSigned) return _mm256_maddubs_epi16(magnitudes(span, side), with_signs(values, span, side));
    return _mm256_maddubs_epi16(kParts == 1 ? magnitudes(span, side) : codes(span, side), values);
  }

  // What must be subtracted from each number that `products` multiplied by, to get the true weight.
  KT_INLINE I32 missing() const {
    if constexpr (kSigned) {
      return I32{};
    } else {
      return kParts == 1 ? Tile::kZeroCode - kIq1Codes[0] + I32(points.downwards[0] & 2) : splat(Tile::kZeroCode);
    }
  }

  KT_INLINE __m256i sums(int part, int side, const ActivationGroup& x) const {
    constexpr int kLargest = kSigned ? Tile::kLargestCode - Tile::kZeroCode : Tile::kLargestCode;
    Dot<4 / kParts, kLargest, 0> dot;
    KT_UNROLL for (int step = 0; step < 4 / kParts; ++step) dot.add_products(step, products(2 * part + step, side, x));
    return __m256i(dot.sums);
  }

  KT_INLINE F32 accumulate(const ActivationGroup& x, F32 sum) const {
    Tile factors;
    I32 exact[kParts];
    KT_UNROLL for (int part = 0; part < kParts; ++part) {
      const __m256i sides[] = {sums(part, 0, x), sums(part, 1, x)};
      exact[part] = I32(first_halves(sides) + second_halves(sides)) + missing() * Tile::negated_sum(x, part);
      factors.scales[part] = points.scales[part];
    }
    return factors.scale_and_add(exact, x, sum);
  }
};

// Calls body(tile, index) for a block's tiles. Decoding them together shares work, and leaves the indices in memory.
template <class Unpacker, class Body>
KT_INLINE void for_each_points(const std::byte* block, const Body& body) {
  constexpr int kTiles = Matmul<Unpacker>::kTilesPerBlock;
  typename Unpacker::Points points[kTiles];
  KT_UNROLL for (int index = 0; index < kTiles; ++index) points[index] = Unpacker::points({block, 0}, index);
  _Pragma("GCC unroll 1") for (int index = 0; index < kTiles; ++index) body(PointTile<Unpacker>{points[index]}, index);
}

template <class Unpacker>
void grid_gemv(const Strip& strip, const std::byte* activations, float* out) {
  using General = Matmul<Unpacker>;
  constexpr size_t kShare = General::kBlockBytes / General::kTilesPerBlock;
  size_t offset = 0;
  for (int row = 0; row < kStripRows; row += kPanelRows) {
    const auto* x = reinterpret_cast<const ActivationGroup*>(activations);
    F32 sum = {};
    for (int block = 0; block < strip.blocks; ++block, offset += General::kBlockBytes) {
      const std::byte* ahead = General::ahead_of(strip, offset);
      for_each_points<Unpacker>(strip.data + offset, [&](const auto& tile, int index) KT_INLINE_LAMBDA {
        // Only as far as the second-level cache, since the grid takes up to half of the first.
        KT_UNROLL for (size_t line = 0; line < kShare; line += kCacheLine) {
          __builtin_prefetch(ahead + index * kShare + line, 0, 2);
        }
        sum = tile.accumulate(*x++, sum);
      });
    }
    store(out + row, sum);
  }
}

}  // namespace kt::KT_ISA
