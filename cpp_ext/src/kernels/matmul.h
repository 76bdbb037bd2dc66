// The matmul and GEMV for every weight format. A tile of weights is unpacked into registers once, and then multiplied
// by every token. Quantised weights stay integers: only the dot products are scaled.
#pragma once

#include "kernels/elementwise.h"
#include "kernels/formats/tile.h"
#include "runtime/arithmetic.h"

namespace kt::KT_ISA {

// How far ahead weights are prefetched into the second-level cache, in bytes: enough to cover memory latency at one
// core's share of the bandwidth. The hardware's own prefetcher stops at every 4 KB, and cannot know which expert comes
// next. Prefetching straight into the first level is slower, since fewer of its misses can be under way at once.
constexpr size_t kPrefetchDistance = 32768;
// From there they are prefetched into the first level this far ahead.
constexpr size_t kNearDistance = 1024;

inline uint32_t stream_read(const std::byte* data, size_t bytes) {
  U32 sums = {};
  for (size_t line = 0; line < bytes; line += kCacheLine) {
    __builtin_prefetch(data + line + kPrefetchDistance, 0, 2);
    KT_UNROLL for (size_t part = 0; part < kCacheLine; part += sizeof sums) sums += load<U32>(data + line + part);
  }
  return sum_lanes(sums);
}

template <class Unpacker>
struct Matmul {
  using Tile = typename Unpacker::Tile;
  using Input = typename Tile::Input;
  static constexpr Format kFormat = Block<Unpacker>::kFormat;
  static constexpr int kTilesPerBlock = kFormat.block_size / Tile::kSize;
  static constexpr size_t kBlockBytes = kFormat.block_bytes * kPanelRows;

  KT_INLINE static const Input& input(const std::byte* activations, int tile) {
    return reinterpret_cast<const Input*>(activations)[tile];
  }

  // Unpacks a tile, and prefetches its share of a later block. Prefetches that are spread out in this way reach more of
  // the memory bandwidth than bursts do.
  KT_INLINE static Tile unpack(const std::byte* block, const std::byte* ahead, int tile, int vector) {
    constexpr size_t kShare = kBlockBytes / (kTilesPerBlock * kPanelVectors);
    KT_UNROLL for (size_t line = 0; line < kShare; line += kCacheLine) {
      const size_t place = (tile * kPanelVectors + vector) * kShare + line;
      __builtin_prefetch(ahead + place, 0, 2);
      __builtin_prefetch(block + round_up(kNearDistance, kBlockBytes) + place);
    }
    return Unpacker::unpack({block, vector * kLanes}, tile);
  }

  // The block to prefetch while the one at `offset` is read. The distance is whole blocks, because a tile reads from
  // all over its block. Past this strip's end it continues in the upcoming strip, and never beyond that.
  KT_INLINE static const std::byte* ahead_of(const Strip& strip, size_t offset) {
    constexpr size_t kDistance = round_up(kPrefetchDistance, kBlockBytes);
    const size_t size = strip.blocks * kBlockBytes * (kStripRows / kPanelRows);
    const size_t target = offset + (kDistance < size ? kDistance : size);
    return target < size ? strip.data + target : strip.upcoming + (target - size);
  }

  // Calls body(block, block to prefetch, tile in block, tile in row). Unrolled, a block's shifts and offsets are
  // constants; but eight copies of a grid's look-up would overflow the cache of decoded instructions.
  template <class Body>
  KT_INLINE static void for_each_tile(const Strip& strip, size_t offset, const Body& body) {
    constexpr int kUnrolled = kFormat.has_grid() ? 1 : kTilesPerBlock;
    for (int block = 0; block < strip.blocks; ++block, offset += kBlockBytes) {
      const std::byte* ahead = ahead_of(strip, offset);
      _Pragma("GCC unroll 1") for (int first = 0; first < kTilesPerBlock; first += kUnrolled) {
        KT_UNROLL for (int step = 0; step < kUnrolled; ++step) {
          body(strip.data + offset, ahead, first + step, block * kTilesPerBlock + first + step);
        }
      }
    }
  }

  // One panel times one token, whose sums stay in registers.
  static void gemv(const Strip& strip, size_t offset, const std::byte* activations, float* out) {
    F32 sums[kPanelVectors] = {};
    for_each_tile(strip, offset,
                  [&](const std::byte* block, const std::byte* ahead, int tile, int index) KT_INLINE_LAMBDA {
                    KT_UNROLL for (int vector = 0; vector < kPanelVectors; ++vector) {
                      F32 sum = unpack(block, ahead, tile, vector).accumulate(input(activations, index), sums[vector]);
                      compiler_barrier(sum);
                      sums[vector] = sum;
                    }
                  });
    KT_UNROLL for (int vector = 0; vector < kPanelVectors; ++vector) store(out + vector * kLanes, sums[vector]);
  }

  // One panel times several tokens, whose sums are kept in `out`, which stays in the first-level cache.
  static void gemm(const Strip& strip, size_t offset, const std::byte* const* activations, int tokens, float* out) {
    for_each_tile(
        strip, offset, [&](const std::byte* block, const std::byte* ahead, int tile, int index) KT_INLINE_LAMBDA {
          Tile tiles[kPanelVectors];
          KT_UNROLL for (int vector = 0; vector < kPanelVectors; ++vector) {
            tiles[vector] = unpack(block, ahead, tile, vector);
          }
          for (int token = 0; token < tokens; ++token) {
            const Input& x = input(activations[token], index);
            float* row = out + token * kStripRows;
            F32 sums[kPanelVectors];  // stored only after both are computed, or x would be read again
            KT_UNROLL for (int vector = 0; vector < kPanelVectors; ++vector) {
              sums[vector] = tiles[vector].accumulate(x, load<F32>(row + vector * kLanes));
            }
            KT_UNROLL for (int vector = 0; vector < kPanelVectors; ++vector) store(row + vector * kLanes, sums[vector]);
          }
        });
  }

  static void matmul(const Strip& strip, const std::byte* const* activations, int tokens, float* out) {
    if (tokens > 1) std::memset(out, 0, sizeof(float) * tokens * kStripRows);
    for (int panel = 0; panel < kStripRows / kPanelRows; ++panel) {
      const size_t offset = panel * kBlockBytes * strip.blocks;
      if (tokens == 1) {
        gemv(strip, offset, activations[0], out + panel * kPanelRows);
      } else {
        gemm(strip, offset, activations, tokens, out + panel * kPanelRows);
      }
    }
  }

  static void dequantise_row(const std::byte* strip, int row, int columns, float* out) {
    const std::byte* panel = strip + row / kPanelRows * kBlockBytes * ceil_div(columns, kFormat.block_size);
    const int lane = row % kLanes;
    for (int first = 0; first < columns; first += Tile::kSize) {
      const Block<Unpacker> block{panel + first / kFormat.block_size * kBlockBytes, row % kPanelRows - lane};
      const Tile tile = Unpacker::unpack(block, first / Tile::kSize % kTilesPerBlock);
      for (int index = 0; index < Tile::kSize && first + index < columns; ++index) {
        out[first + index] = tile.weight(lane, index);
      }
    }
  }
};

}  // namespace kt::KT_ISA
