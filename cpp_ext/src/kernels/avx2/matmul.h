// Chooses the matmul kernel on AVX2. The general one in kernels/matmul.h keeps a tile and several sums in registers at
// once, which AVX2's 16 cannot hold.
#pragma once

#include "kernels/avx2/points.h"
#include "kernels/avx2/staged.h"
#include "kernels/avx2/streamed.h"

namespace kt::KT_ISA {

template <class Unpacker>
struct Avx2Matmul {
  static void matmul(const Strip& strip, const std::byte* const* activations, int tokens, float* out) {
    if constexpr (!Block<Unpacker>::kFormat.quantised) {
      Matmul<Unpacker>::matmul(strip, activations, tokens, out);
    } else if constexpr (HasGrid<Unpacker>) {
      if (tokens == 1) return grid_gemv<Unpacker>(strip, activations[0], out);
      StagedMatmul<Unpacker>::matmul(strip, activations, tokens, out);
    } else {
      matmul_by_count(strip, activations, tokens, out);
    }
  }

  // Takes the streamed kernel for as many tokens as it has registers for. A format with a scale for each 16 weights has
  // two parts in a tile, and so needs twice the sums for each token.
  template <int kTokens = 1>
  KT_INLINE static void matmul_by_count(const Strip& strip, const std::byte* const* activations, int tokens,
                                        float* out) {
    if constexpr (kTokens * Unpacker::Tile::kPartCount > kPairTokens) {
      StagedMatmul<Unpacker>::matmul(strip, activations, tokens, out);
    } else if (tokens == kTokens) {
      StreamedMatmul<Unpacker, kTokens>::matmul(strip, activations, out);
    } else {
      matmul_by_count<kTokens + 1>(strip, activations, tokens, out);
    }
  }
};

}  // namespace kt::KT_ISA
