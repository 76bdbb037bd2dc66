// The AVX2 matmul for many tokens. Tiles are unpacked once into a buffer in the first-level cache, the stage, and then
// multiplied by four tokens at a time.
#pragma once

#include <algorithm>

#include "kernels/avx2/pair.h"
#include "kernels/avx2/points.h"

namespace kt::KT_ISA {

constexpr int kStagedTiles = 16;  // of each panel; a third of the first-level cache

template <class Tile>
struct Stage {
  Tile tiles[kStagedTiles][kPair];
  int first;  // tile in its row
  int count;

  // Weights are prefetched here and not while unpacking, so that memory and arithmetic are busy together.
  template <int kTokens>
  [[gnu::noinline]] void matmul(const std::byte* const* activations, float* out, const std::byte* ahead,
                                size_t bytes_per_tile) const {
    MicroKernel<Tile, kTokens> micro_kernel(activations, first);
    for (int index = 0, end = count; index < end; ++index, ahead += bytes_per_tile) {
      for (size_t line = 0; line < bytes_per_tile; line += kCacheLine) __builtin_prefetch(ahead + line, 0, 2);
      micro_kernel.add([&](int panel, int word) KT_INLINE_LAMBDA { return tiles[index][panel].codes[word]; },
                       tiles[index], out);
    }
  }
};

template <class Unpacker>
struct StagedMatmul {
  using Tile = typename Unpacker::Tile;
  static constexpr size_t kBlockBytes = Matmul<Unpacker>::kBlockBytes;
  static constexpr int kTiles = Matmul<Unpacker>::kTilesPerBlock;
  static constexpr int kStagedBlocks = kStagedTiles / kTiles;

  static void matmul(const Strip& strip, const std::byte* const* activations, int tokens, float* out) {
    const size_t panel_bytes = kBlockBytes * strip.blocks;
    std::memset(out, 0, sizeof(float) * tokens * kStripRows);
    Stage<Tile> stage;
    for_each_pair(strip, panel_bytes, [&](const std::byte* data, const std::byte* next, int row) KT_INLINE_LAMBDA {
      for (int block = 0; block < strip.blocks; block += kStagedBlocks) {
        fill(data, panel_bytes, block, std::min(kStagedBlocks, strip.blocks - block), stage);
        matmul_stage(stage, activations, tokens, out + row, next + block * kPair * kBlockBytes);
      }
    });
  }

  KT_INLINE static void fill(const std::byte* data, size_t panel_bytes, int first_block, int blocks,
                             Stage<Tile>& stage) {
    stage.first = first_block * kTiles;
    stage.count = blocks * kTiles;
    _Pragma("GCC unroll 1") for (int panel = 0; panel < kPair; ++panel) {
      for (int block = 0; block < blocks; ++block) {
        unpack(data + panel * panel_bytes + (first_block + block) * kBlockBytes, panel, stage.tiles + block * kTiles);
      }
    }
  }

  KT_INLINE static void unpack(const std::byte* block, int panel, Tile (*pairs)[kPair]) {
    if constexpr (HasGrid<Unpacker>) {
      for_each_points<Unpacker>(
          block, [&](const auto& tile, int index) KT_INLINE_LAMBDA { tile.unpack(pairs[index][panel]); });
    } else {
      unpack_factors<Unpacker>(block, panel, pairs);
      KT_UNROLL for (int index = 0; index < kTiles; ++index) {
        const Tile tile = Unpacker::unpack({block, 0}, index);
        KT_UNROLL for (int word = 0; word < 8; ++word) pairs[index][panel].codes[word] = tile.codes[word];
      }
    }
  }

  // Multiplies the stage by all tokens, four at a time. Each call prefetches an equal part of a later stage's weights.
  KT_INLINE static void matmul_stage(const Stage<Tile>& stage, const std::byte* const* activations, int tokens,
                                     float* out, const std::byte* ahead) {
    const size_t share = ceil_div(kPair * kBlockBytes / kTiles, size_t(ceil_div(tokens, kPairTokens)));
    for (; tokens > 0; tokens -= kPairTokens) {
      switch (tokens) {
        case 1:
          return stage.template matmul<1>(activations, out, ahead, share);
        case 2:
          return stage.template matmul<2>(activations, out, ahead, share);
        case 3:
          return stage.template matmul<3>(activations, out, ahead, share);
        default:
          stage.template matmul<kPairTokens>(activations, out, ahead, share);
      }
      activations += kPairTokens;
      out += kPairTokens * kStripRows;
      ahead += share * stage.count;
    }
  }
};

}  // namespace kt::KT_ISA
