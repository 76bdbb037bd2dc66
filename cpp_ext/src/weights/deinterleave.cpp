#include "weights/deinterleave.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <utility>

#include "runtime/arithmetic.h"
#include "weights/format.h"

namespace kt {
namespace {

// Vectors of 16 bytes already outrun a core's share of RAM, and every CPU has them, so there is one version of this.
using Words = uint32_t __attribute__((vector_size(16)));
using Halves = uint16_t __attribute__((vector_size(16)));
using Pair = uint64_t __attribute__((vector_size(16)));

constexpr int kTileRows = 4;
constexpr size_t kPrefetchBytes = 4096;

// The same word of four rows, from each of four places `step` apart, becomes four words of each row.
// Words of two bytes are taken from eight places, and paired first.
template <int kWordBytes>
void transpose_tile(const std::byte* from, size_t step, std::byte* to, size_t stride) {
  Words in[4];
  for (int word = 0; word < 4; ++word) {
    if constexpr (kWordBytes == 4) {
      std::memcpy(&in[word], from + word * step, sizeof(Words));
    } else {
      uint64_t even, odd;
      std::memcpy(&even, from + 2 * word * step, sizeof even);
      std::memcpy(&odd, from + (2 * word + 1) * step, sizeof odd);
      in[word] = Words(__builtin_shufflevector(Halves(Pair{even}), Halves(Pair{odd}), 0, 8, 1, 9, 2, 10, 3, 11));
    }
  }
  const Words low[] = {__builtin_shufflevector(in[0], in[1], 0, 4, 1, 5),
                       __builtin_shufflevector(in[0], in[1], 2, 6, 3, 7)};
  const Words high[] = {__builtin_shufflevector(in[2], in[3], 0, 4, 1, 5),
                        __builtin_shufflevector(in[2], in[3], 2, 6, 3, 7)};
  for (int half = 0; half < 2; ++half) {
    const Words first = __builtin_shufflevector(low[half], high[half], 0, 1, 4, 5);
    const Words second = __builtin_shufflevector(low[half], high[half], 2, 3, 6, 7);
    std::memcpy(to + 2 * half * stride, &first, sizeof first);
    std::memcpy(to + (2 * half + 1) * stride, &second, sizeof second);
  }
}

template <int kFormat>
void deinterleave_as(const std::byte* panel, int lanes, int blocks, std::byte* out, size_t stride) {
  constexpr Format kLayout = kFormats[kFormat];
  constexpr int kWordBytes = kLayout.word_bytes, kWords = kLayout.words(), kTileWords = sizeof(Words) / kWordBytes;
  constexpr int kTiles = ceil_div(kWords, kTileWords);
  constexpr int kOddBytes = kLayout.lead_bytes + kLayout.trail_bytes;
  constexpr int kOddAt = kLayout.lead_bytes ? 0 : kWords * kWordBytes;
  static_assert(kWords >= kTileWords);
  const size_t step = lanes * kWordBytes, interleaved_bytes = lanes * kLayout.block_bytes;
  for (int block = 0; block < blocks; ++block, panel += interleaved_bytes, out += kLayout.block_bytes) {
    for (int lane = 0; lane < lanes; lane += kTileRows) {
      // The tiles read a block out of order, which the CPU's own prefetcher follows badly.
      for (int line = 0; line < kTileRows * kLayout.block_bytes; line += kCacheLine) {
        __builtin_prefetch(panel + kPrefetchBytes + lane * kLayout.block_bytes + line, 0, 2);
      }
      std::byte* rows = out + lane * stride;
#pragma GCC unroll 16
      for (int tile = 0; tile < kTiles; ++tile) {
        const int word = std::min(tile * kTileWords, kWords - kTileWords);  // the last tile may overlap the one before
        transpose_tile<kWordBytes>(panel + word * step + lane * kWordBytes, step,
                                   rows + kLayout.lead_bytes + word * kWordBytes, stride);
      }
      for (int row = 0; kOddBytes > 0 && row < kTileRows; ++row) {
        std::memcpy(rows + row * stride + kOddAt, panel + kWords * step + (lane + row) * kOddBytes, kOddBytes);
      }
    }
  }
}

template <int... kFormat>
constexpr auto tabulate(std::integer_sequence<int, kFormat...>) {
  return std::array{&deinterleave_as<kFormat>...};
}

}  // namespace

void deinterleave(int format, const std::byte* panel, int lanes, int blocks, std::byte* out, size_t stride) {
  static constexpr auto kTable = tabulate(std::make_integer_sequence<int, kFormatCount>{});
  kTable[format](panel, lanes, blocks, out, stride);
}

}  // namespace kt
