// The AVX2 GEMV, and the matmul for up to four tokens. Codes are unpacked as they are read, so that memory and
// arithmetic are busy together.
#pragma once

#include <algorithm>

#include "kernels/avx2/pair.h"

namespace kt::KT_ISA {

template <class Unpacker, int kTokens>
struct StreamedMatmul {
  using Tile = typename Unpacker::Tile;
  static constexpr size_t kBlockBytes = Matmul<Unpacker>::kBlockBytes;
  static constexpr int kTiles = Matmul<Unpacker>::kTilesPerBlock;
  // Enough to make the codes' shifts constants. More would overflow the cache of decoded instructions.
  static constexpr int kUnrolled = std::min(kTiles, 2 * Tile::kPartCount);

  [[gnu::noinline]] static void matmul(const Strip& strip, const std::byte* const* activations, float* out) {
    const size_t panel_bytes = kBlockBytes * strip.blocks;
    KT_UNROLL for (int row = 0; row < kTokens * kStripRows; row += kLanes) store(out + row, F32{});
    for_each_pair(strip, panel_bytes, [&](const std::byte* data, const std::byte* ahead, int row) KT_INLINE_LAMBDA {
      MicroKernel<Tile, kTokens> micro_kernel(activations, 0);
      for (int block = 0; block < strip.blocks; ++block, data += kBlockBytes, ahead += kPair * kBlockBytes) {
        add_blocks({data, data + panel_bytes}, ahead, micro_kernel, out + row);
      }
    });
  }

  KT_INLINE static void add_blocks(const std::byte* const (&blocks)[kPair], const std::byte* ahead,
                                   MicroKernel<Tile, kTokens>& micro_kernel, float* out) {
    constexpr size_t kShare = kPair * kBlockBytes / kTiles;
    Tile factors[kTiles][kPair];
    KT_UNROLL for (int panel = 0; panel < kPair; ++panel) unpack_factors<Unpacker>(blocks[panel], panel, factors);
    _Pragma("GCC unroll 1") for (unsigned round = 0; round < kTiles / kUnrolled; ++round) {
      KT_UNROLL for (unsigned step = 0; step < kUnrolled; ++step) {
        const int tile = round * kUnrolled + step;
        KT_UNROLL for (size_t line = 0; line < kShare; line += kCacheLine) {
          __builtin_prefetch(ahead + tile * kShare + line, 0, 2);
        }
        const auto codes = [&](int panel, int word)
                               KT_INLINE_LAMBDA { return Unpacker::unpack({blocks[panel], 0}, tile).codes[word]; };
        micro_kernel.add(codes, factors[tile], out);
      }
    }
  }
};

}  // namespace kt::KT_ISA
