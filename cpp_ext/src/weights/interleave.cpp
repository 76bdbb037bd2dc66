#include "weights/interleave.h"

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

constexpr size_t kPrefetchBytes = 4096;

// The same word of four rows, from each of four places `step` apart, becomes four words of each row.
// Words of two bytes are taken from eight places, and paired first.
template <int kWordBytes>
[[gnu::always_inline]] inline void transpose_tile(const std::byte* from, size_t step, std::byte* to, size_t stride) {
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

// How tiles cover one block of a format.
template <int kFormat>
struct Tiling {
  static constexpr Format kLayout = kFormats[kFormat];
  static constexpr int kBlockBytes = kLayout.block_bytes, kLeadBytes = kLayout.lead_bytes;
  static constexpr int kWordBytes = kLayout.word_bytes, kWords = kLayout.words();
  static constexpr int kTileWords = sizeof(Words) / kWordBytes, kTiles = ceil_div(kWords, kTileWords);
  static constexpr int kOddBytes = kLeadBytes + kLayout.trail_bytes, kOddAt = kLeadBytes ? 0 : kWords * kWordBytes;
  static_assert(kWords >= kTileWords);

  // The last tile may overlap the one before.
  static constexpr int first_word(int tile) { return std::min(tile * kTileWords, kWords - kTileWords); }
};

template <int kFormat>
void deinterleave_as(const std::byte* panel, int lanes, int blocks, std::byte* out, size_t stride) {
  using Layout = Tiling<kFormat>;
  const size_t step = lanes * Layout::kWordBytes, interleaved_bytes = lanes * Layout::kBlockBytes;
  for (int block = 0; block < blocks; ++block, panel += interleaved_bytes, out += Layout::kBlockBytes) {
    for (int lane = 0; lane < lanes; lane += kTileRows) {
      // The tiles read a block out of order, which the CPU's own prefetcher follows badly.
      for (int line = 0; line < kTileRows * Layout::kBlockBytes; line += kCacheLine) {
        __builtin_prefetch(panel + kPrefetchBytes + lane * Layout::kBlockBytes + line, 0, 2);
      }
      std::byte* rows = out + lane * stride;
#pragma GCC unroll 16
      for (int tile = 0; tile < Layout::kTiles; ++tile) {
        const int word = Layout::first_word(tile);
        transpose_tile<Layout::kWordBytes>(panel + word * step + lane * Layout::kWordBytes, step,
                                           rows + Layout::kLeadBytes + word * Layout::kWordBytes, stride);
      }
      for (int row = 0; Layout::kOddBytes > 0 && row < kTileRows; ++row) {
        std::memcpy(rows + row * stride + Layout::kOddAt,
                    panel + Layout::kWords * step + (lane + row) * Layout::kOddBytes, Layout::kOddBytes);
      }
    }
  }
}

// The inverse of `transpose_tile`.
template <int kWordBytes>
[[gnu::always_inline]] inline void spread_tile(const std::byte* from, size_t stride, std::byte* to, size_t step) {
  if constexpr (kWordBytes == 4) {
    transpose_tile<4>(from, stride, to, step);
  } else {
    Halves in[kTileRows];
    for (int row = 0; row < kTileRows; ++row) std::memcpy(&in[row], from + row * stride, sizeof(Halves));
    Words pairs[2][2];  // by the pair of rows, and the half of the words
    for (int pair = 0; pair < 2; ++pair) {
      pairs[pair][0] = Words(__builtin_shufflevector(in[2 * pair], in[2 * pair + 1], 0, 8, 1, 9, 2, 10, 3, 11));
      pairs[pair][1] = Words(__builtin_shufflevector(in[2 * pair], in[2 * pair + 1], 4, 12, 5, 13, 6, 14, 7, 15));
    }
    for (int half = 0; half < 2; ++half) {
      const Pair out[] = {Pair(__builtin_shufflevector(pairs[0][half], pairs[1][half], 0, 4, 1, 5)),
                          Pair(__builtin_shufflevector(pairs[0][half], pairs[1][half], 2, 6, 3, 7))};
      for (int word = 0; word < 4; ++word) {
        const uint64_t rows = out[word / 2][word % 2];
        std::memcpy(to + (4 * half + word) * step, &rows, sizeof rows);
      }
    }
  }
}

// The words come first and the odd bytes of a block last, which keeps the words aligned.
template <int kFormat>
void interleave_as(const std::byte* rows, size_t stride, int blocks, int lane, int lanes, std::byte* panel) {
  using Layout = Tiling<kFormat>;
  const size_t step = lanes * Layout::kWordBytes, interleaved_bytes = lanes * Layout::kBlockBytes;
  for (int block = 0; block < blocks; ++block, panel += interleaved_bytes, rows += Layout::kBlockBytes) {
    // A row is too short for the CPU's own prefetcher, so the next tile's rows are fetched beside these.
    for (int row = kTileRows; row < 2 * kTileRows; ++row) {
      for (int line = 0; line < Layout::kBlockBytes; line += kCacheLine)
        __builtin_prefetch(rows + row * stride + line, 0, 2);
    }
#pragma GCC unroll 16
    for (int tile = 0; tile < Layout::kTiles; ++tile) {
      const int word = Layout::first_word(tile);
      spread_tile<Layout::kWordBytes>(rows + Layout::kLeadBytes + word * Layout::kWordBytes, stride,
                                      panel + word * step + lane * Layout::kWordBytes, step);
    }
    for (int row = 0; Layout::kOddBytes > 0 && row < kTileRows; ++row) {
      std::memcpy(panel + Layout::kWords * step + (lane + row) * Layout::kOddBytes,
                  rows + row * stride + Layout::kOddAt, Layout::kOddBytes);
    }
  }
}

template <int... kFormat>
constexpr auto tabulate(std::integer_sequence<int, kFormat...>) {
  return std::array{std::pair{&interleave_as<kFormat>, &deinterleave_as<kFormat>}...};
}

constexpr auto kTable = tabulate(std::make_integer_sequence<int, kFormatCount>{});

}  // namespace

void interleave_tile(int format, const std::byte* rows, size_t stride, int blocks, int lane, int lanes,
                     std::byte* panel) {
  kTable[format].first(rows, stride, blocks, lane, lanes, panel);
}

void deinterleave(int format, const std::byte* panel, int lanes, int blocks, std::byte* out, size_t stride) {
  kTable[format].second(panel, lanes, blocks, out, stride);
}

}  // namespace kt
