// The K-quants and IQ4_XS. A super-block of 256 weights has one float16 scale, and a small integer scale for each 16 or
// 32.
#pragma once

#include "kernels/formats/small_blocks.h"

namespace kt::KT_ISA {

// Words 0-3: a nibble of scale and of minimum per 16. 4-19: 2-bit codes. 20: the two float16 factors.
struct Q2_K {
  static constexpr std::string_view kName = "Q2_K";
  using Tile = QuantisedTile<2, 3, 0, true>;

  KT_INLINE static Tile unpack(Block<Q2_K> block, int index) {
    Tile tile;
    KT_UNROLL for (int part = 0; part < 2; ++part) {
      const U32 factors = block.byte(2 * index + part);
      tile.scales[part] = low_half(block.word(20)) * to_float(factors & 15);
      tile.minimums[part] = high_half(block.word(20)) * to_float(factors >> 4);
    }
    KT_UNROLL for (int word = 0; word < 8; ++word) {
      tile.codes[word] = byte_fields(block.word(4 + index / 4 * 8 + word), index % 4 * 2, 2);
    }
    return tile;
  }
};

// Words 0-7: third bits. 8-23: low two bits. 24-25: low nibbles of the scales. 26: their top two bits.
struct Q3_K {
  static constexpr std::string_view kName = "Q3_K";
  using Tile = QuantisedTile<2, 7, 4>;

  KT_INLINE static Tile unpack(Block<Q3_K> block, int index) {
    const U32 four_scales = byte_fields(block.word(24 + index / 2 % 2), index / 4 * 4, 4) |
                            byte_fields(block.word(26), index / 2 * 2, 2, 4);
    Tile tile;
    KT_UNROLL for (int part = 0; part < 2; ++part) {
      tile.scales[part] = block.odd_half() * to_float(I32(four_scales >> (index % 2 * 16 + part * 8) & 63) - 32);
    }
    KT_UNROLL for (int word = 0; word < 8; ++word) {
      tile.codes[word] = byte_fields(block.word(8 + index / 4 * 8 + word), index % 4 * 2, 2) |
                         byte_fields(block.word(word), index, 1, 2);
    }
    return tile;
  }
};

// Word 0: the two float16 factors. 1-3: 6-bit scales and minimums. Then any fifth bits, then the nibbles.
template <int kBits>
struct AffineK {
  static constexpr std::string_view kName = kBits == 4 ? "Q4_K" : "Q5_K";
  using Tile = QuantisedTile<1, (1 << kBits) - 1, 0, true>;

  // The first four lie whole in word 1 (scales) or 2 (minimums). The rest use its top bits and word 3.
  KT_INLINE static F32 six_bits(Block<AffineK> block, int word, int index) {
    const U32 four = index < 4 ? block.word(word)
                               : byte_fields(block.word(3), 4 * (word - 1), 4) | byte_fields(block.word(word), 6, 2, 4);
    return to_float(four >> (index % 4 * 8) & 63);
  }

  KT_INLINE static Tile unpack(Block<AffineK> block, int index) {
    Tile tile{.scales = {low_half(block.word(0)) * six_bits(block, 1, index)},
              .minimums = {high_half(block.word(0)) * six_bits(block, 2, index)}};
    KT_UNROLL for (int word = 0; word < 8; ++word) {
      tile.codes[word] = byte_fields(block.word((kBits == 4 ? 4 : 12) + index / 2 * 8 + word), index % 2 * 4, 4);
      if constexpr (kBits == 5) tile.codes[word] |= byte_fields(block.word(4 + word), index, 1, 4);
    }
    return tile;
  }
};

// Words 0-31: low nibbles. 32-47: top two bits. 48-51: a signed byte of scale per 16.
struct Q6_K {
  static constexpr std::string_view kName = "Q6_K";
  using Tile = QuantisedTile<2, 63, 32>;

  KT_INLINE static Tile unpack(Block<Q6_K> block, int index) {
    Tile tile;
    KT_UNROLL for (int part = 0; part < 2; ++part) {
      const U32 scale_on_top = block.word(48 + index / 2) << (24 - index % 2 * 16 - part * 8);
      tile.scales[part] = block.odd_half() * to_float(I32(scale_on_top) >> 24);
    }
    KT_UNROLL for (int word = 0; word < 8; ++word) {
      tile.codes[word] = byte_fields(block.word(index / 4 * 16 + index % 2 * 8 + word), index % 4 / 2 * 4, 4) |
                         byte_fields(block.word(32 + index / 4 * 8 + word), index % 4 * 2, 2, 4);
    }
    return tile;
  }
};

// Word 0: the float16 factor and the scales' top two bits. 1: their low nibbles. Then nibbles as in IQ4_NL.
struct IQ4_XS {
  static constexpr std::string_view kName = "IQ4_XS";
  using Tile = QuantisedTile<1, 255, 128>;

  KT_INLINE static Tile unpack(Block<IQ4_XS> block, int index) {
    const U32 scale = (block.word(1) >> 4 * index & 15) | (block.word(0) >> (12 + 2 * index) & 0x30);
    Tile tile{.scales = {low_half(block.word(0)) * to_float(I32(scale) - 32)}};
    split_nibbles(block, 2 + 4 * index, tile.codes);
    look_up_all(kNonLinearLevels, tile.codes);
    return tile;
  }
};

}  // namespace kt::KT_ISA
