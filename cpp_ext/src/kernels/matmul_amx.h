// The matmul for many tokens on AMX. The unit gives the same integers as `dot`, so the bits are those of AVX-512.
//
// A vector of codes is just one row of the unit's right-hand operand. Its registers hold:
//   0-3  dot products, 16 tokens by 16 rows each     4-5  activations of 16 tokens each     6-7  codes of 16 rows each
#pragma once

#include "kernels/matmul.h"

namespace kt::KT_ISA {

static_assert(kLanes == 16 && kPanelRows == kStripRows);

constexpr int kMostAmxTokens = 32;
// With fewer, most of each register would be padding.
constexpr int kFewestAmxTokens = 12;

struct alignas(kCacheLine) AmxShapes {
  uint8_t palette = 1;
  uint8_t reserved[15] = {};
  uint16_t row_bytes[16];
  uint8_t rows[16];
};

// GCC's tile intrinsics do not tell the optimiser which memory they touch.
KT_INLINE void memory_barrier(const void* escaping) { asm volatile("" : : "r"(escaping) : "memory"); }

template <class Unpacker>
struct AmxMatmul : Matmul<Unpacker> {};

template <class Unpacker>
  requires(Block<Unpacker>::kFormat.quantised)
struct AmxMatmul<Unpacker> {
  using Vectors = Matmul<Unpacker>;
  using Tile = typename Unpacker::Tile;
  static constexpr int kWords = Tile::kWords, kParts = 8 / kWords;

  // One tile on its way through the unit.
  struct Stage {
    Tile tiles[kPanelVectors];
    alignas(kCacheLine) int8_t values[kMostAmxTokens][kGroupSize];
    I32 products[kParts][kMostAmxTokens][kPanelVectors];
  };

  KT_INLINE static void start(Stage& stage, const Strip& strip, int index, const std::byte* const* activations,
                              int tokens) {
    const size_t offset = index / Vectors::kTilesPerBlock * Vectors::kBlockBytes;
    const int tile = index % Vectors::kTilesPerBlock;
    KT_UNROLL for (int vector = 0; vector < kPanelVectors; ++vector) {
      stage.tiles[vector] = Vectors::unpack(strip.data + offset, Vectors::ahead_of(strip, offset), tile, vector);
    }
    for (int token = 0; token < tokens; ++token) {
      std::memcpy(stage.values[token], Vectors::input(activations[token], index).values, kGroupSize);
    }
    memory_barrier(&stage);
    KT_UNROLL for (int part = 0; part < kParts; ++part) dot_part(stage, part, tokens > 16);
    memory_barrier(&stage);
  }

  KT_INLINE static void dot_part(Stage& stage, int part, bool has_second_sixteen) {
    constexpr int kProductStride = sizeof stage.products[0][0];
    _tile_loadd(6, &stage.tiles[0].codes[part * kWords], sizeof(U32));
    _tile_loadd(7, &stage.tiles[1].codes[part * kWords], sizeof(U32));
    _tile_loadd(4, &stage.values[0][part * 16], kGroupSize);
    _tile_zero(0);
    _tile_zero(1);
    _tile_dpbsud(0, 4, 6);
    _tile_dpbsud(1, 4, 7);
    if (has_second_sixteen) {
      _tile_loadd(5, &stage.values[16][part * 16], kGroupSize);
      _tile_zero(2);
      _tile_zero(3);
      _tile_dpbsud(2, 5, 6);
      _tile_dpbsud(3, 5, 7);
      _tile_stored(2, &stage.products[part][16][0], kProductStride);
      _tile_stored(3, &stage.products[part][16][1], kProductStride);
    }
    _tile_stored(0, &stage.products[part][0][0], kProductStride);
    _tile_stored(1, &stage.products[part][0][1], kProductStride);
  }

  KT_INLINE static void finish(const Stage& stage, int index, const std::byte* const* activations, int tokens,
                               float* out) {
    for (int token = 0; token < tokens; ++token) {
      const ActivationGroup& x = Vectors::input(activations[token], index);
      KT_UNROLL for (int vector = 0; vector < kPanelVectors; ++vector) {
        I32 exact[kParts];
        KT_UNROLL for (int part = 0; part < kParts; ++part) {
          exact[part] = stage.products[part][token][vector] + splat(Tile::negated_sum(x, part)) * Tile::kZeroCode;
        }
        float* sum = out + token * kStripRows + vector * kLanes;
        store(sum, stage.tiles[vector].scale_and_add(exact, x, load<F32>(sum)));
      }
    }
  }

  static void matmul(const Strip& strip, const std::byte* const* activations, int tokens, float* out) {
    if (tokens < kFewestAmxTokens) return Vectors::matmul(strip, activations, tokens, out);
    if (tokens > kMostAmxTokens) {
      const int half = tokens / 2;
      matmul(strip, activations, half, out);
      return matmul(strip, activations + half, tokens - half, out + half * kStripRows);
    }
    static constexpr AmxShapes kShapes{.row_bytes = {64, 64, 64, 64, 4 * kWords, 4 * kWords, 64, 64},
                                       .rows = {16, 16, 16, 16, 16, 16, kWords, kWords}};
    memory_barrier(&kShapes);
    _tile_loadconfig(&kShapes);
    std::memset(out, 0, sizeof(float) * tokens * kStripRows);

    // The vector units scale one tile's dot products while the matrix unit works on the next.
    Stage stages[2];
    for (Stage& stage : stages) std::memset(stage.values, 0, sizeof stage.values);
    const int tiles = strip.blocks * Vectors::kTilesPerBlock;
    for (int index = 0; index <= tiles; ++index) {
      if (index < tiles) start(stages[index % 2], strip, index, activations, tokens);
      if (index > 0) finish(stages[(index - 1) % 2], index - 1, activations, tokens, out);
    }
    _tile_release();  // or every context switch would save 8 KB more
  }
};

}  // namespace kt::KT_ISA
