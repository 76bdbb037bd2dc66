// The micro-kernel of the AVX2 matmuls: a tile from each of two panels, times up to four tokens.
//
// With one tile and one token, each instruction would wait for the one before. A pair of tiles gives independent work,
// and shares each broadcast of the activations.
#pragma once

#include "kernels/matmul.h"

namespace kt::KT_ISA {

static_assert(kPanelVectors == 1);

constexpr int kPair = 2;
constexpr int kPairTokens = 4;

// Holds each token's place in its row of activations, which `add` moves on by one tile.
template <class Tile, int kTokens>
struct MicroKernel {
  static constexpr bool kWraps = Tile::kLargestCode == 63;

  const ActivationGroup* x[kTokens];

  KT_INLINE MicroKernel(const std::byte* const* activations, int first_tile) {
    KT_UNROLL for (int token = 0; token < kTokens; ++token) {
      x[token] = reinterpret_cast<const ActivationGroup*>(activations[token]) + first_tile;
    }
  }

  // Adds the next pair of tiles' dot products to `out`. The codes come from codes(panel, word), so `factors` need hold
  // only the scales and minimums.
  template <class Codes>
  KT_INLINE void add(const Codes& codes, const Tile (&factors)[kPair], float* out) {
    I32 exact[kTokens][kPair][Tile::kPartCount];
    KT_UNROLL for (int part = 0; part < Tile::kPartCount; ++part) dots(codes, part, exact);
    KT_UNROLL for (int token = 0; token < kTokens; ++token) {
      float* row = out + token * kStripRows;
      F32 sums[kPair];  // stored only after both are computed, or x would be read again
      KT_UNROLL for (int panel = 0; panel < kPair; ++panel) {
        sums[panel] = factors[panel].scale_and_add(exact[token][panel], *x[token], load<F32>(row + panel * kLanes));
      }
      KT_UNROLL for (int panel = 0; panel < kPair; ++panel) store(row + panel * kLanes, sums[panel]);
      ++x[token];
    }
  }

  template <class Codes>
  KT_INLINE void dots(const Codes& codes, int part, I32 (&exact)[kTokens][kPair][Tile::kPartCount]) const {
    Dot<Tile::kWords, Tile::kLargestCode, Tile::kZeroCode, kWraps> dots[kTokens][kPair];
    KT_UNROLL for (int word = 0; word < Tile::kWords; ++word) {
      const U32 pair[] = {codes(0, part * Tile::kWords + word), codes(1, part * Tile::kWords + word)};
      KT_UNROLL for (int token = 0; token < kTokens; ++token) {
        const I32 values = splat(load<int32_t>(x[token]->values + part * 16 + 4 * word));
        KT_UNROLL for (int panel = 0; panel < kPair; ++panel) {
          dots[token][panel].add(word, pair[panel], values);
          dots[token][panel].keep_order(word);
        }
      }
    }
    KT_UNROLL for (int token = 0; token < kTokens; ++token) {
      KT_UNROLL for (int panel = 0; panel < kPair; ++panel) {
        const auto& dot = dots[token][panel];
        exact[token][panel][part] =
            kWraps ? dot.total(x[token]->centring[part]) : dot.total(Tile::negated_sum(*x[token], part));
      }
    }
  }
};

// A strip's two pairs of panels. Calls body(first panel's bytes, the next pair's, first row).
template <class Body>
KT_INLINE void for_each_pair(const Strip& strip, size_t panel_bytes, const Body& body) {
  _Pragma("GCC unroll 1") for (int row = 0; row < kStripRows; row += kPair * kPanelRows) {
    const std::byte* data = strip.data + row / kPanelRows * panel_bytes;
    body(data, row + kPair * kPanelRows < kStripRows ? data + kPair * panel_bytes : strip.upcoming, row);
  }
}

// A block's scales share most of their decoding, which the compiler sees only if nothing is stored in between.
template <class Unpacker>
KT_INLINE void unpack_factors(const std::byte* block, int panel, typename Unpacker::Tile (*pairs)[kPair]) {
  constexpr int kTiles = Matmul<Unpacker>::kTilesPerBlock;
  typename Unpacker::Tile tiles[kTiles];
  KT_UNROLL for (int tile = 0; tile < kTiles; ++tile) tiles[tile].copy_factors(Unpacker::unpack({block, 0}, tile));
  KT_UNROLL for (int tile = 0; tile < kTiles; ++tile) pairs[tile][panel].copy_factors(tiles[tile]);
}

}  // namespace kt::KT_ISA
