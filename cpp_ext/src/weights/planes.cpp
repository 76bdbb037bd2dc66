#include "weights/planes.h"

#include <bit>
#include <cstring>

#include "ops/checks.h"

namespace kt {
namespace {

using Bytes = uint8_t __attribute__((vector_size(16)));
using Pair = uint64_t __attribute__((vector_size(16)));

// In a block, byte i of the codes that share a scale has code i of their first half and code i of their second.
template <int kBytes>
void pair_halves(const uint8_t* neighbours, std::byte* out) {
  static_assert(kBytes <= sizeof(Bytes));
  constexpr uint64_t kLow = 0x0f0f0f0f0f0f0f0f;
  uint64_t first = 0, second = 0;
  std::memcpy(&first, neighbours, kBytes / 2);
  std::memcpy(&second, neighbours + kBytes / 2, kBytes / 2);
  const Pair even{(first & kLow) | (second & kLow) << 4}, odd{(first >> 4 & kLow) | (second & ~kLow)};
  const Bytes paired =
      __builtin_shufflevector(Bytes(even), Bytes(odd), 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
  std::memcpy(out, &paired, kBytes);
}

float float8_value(uint32_t code) {
  const uint32_t magnitude = code & 127;
  const float value = magnitude < 8 ? magnitude * 0x1p-9f : std::bit_cast<float>((magnitude << 20) + (120u << 23));
  return code < 128 ? value : -value;
}

}  // namespace

void Planes::widen_float8(int row, std::byte* out) const {
  const uint8_t *codes = codes_.bytes[row], *scales = scales_->bytes[row / tile_.rows];
  for (int column = part_.first_column; column < part_.first_column + part_.columns; ++column, out += sizeof(float)) {
    float weight;
    std::memcpy(&weight, scales + column / tile_.columns * sizeof weight, sizeof weight);
    weight *= float8_value(codes[column]);
    std::memcpy(out, &weight, sizeof weight);
  }
}

// A block is kWeights codes of kBits, and kScales scales. Those come before codes of 4 bits, and after codes of 8.
template <int kWeights, int kBits, int kScales, int kScaleBytes>
void Planes::join_blocks(int row, std::byte* out) const {
  constexpr int kRun = kWeights / kScales, kRunBytes = kRun * kBits / 8;
  constexpr int kCodesAt = kBits == 4 ? kScales * kScaleBytes : 0, kScalesAt = kBits == 4 ? 0 : kWeights;
  const uint8_t* codes = codes_.bytes[row] + size_t(part_.first_column) * kBits / 8;
  const uint8_t* scale = scales_->bytes[row / tile_.rows] + part_.first_column / tile_.columns * kScaleBytes;
  const int tile_columns = tile_.columns, blocks = part_.columns / kWeights;
  // A row is too short for the CPU's own prefetcher, so the one that is joined four rows later is fetched beside it.
  const size_t ahead = size_t{4} * part_.row_step * codes_.bytes.stride;
  int column_in_tile = part_.first_column % tile_columns;
  for (int block = 0; block < blocks; ++block, out += kScales * (kRunBytes + kScaleBytes)) {
    for (int line = 0; line < kScales * kRunBytes; line += kCacheLine) __builtin_prefetch(codes + ahead + line, 0, 2);
    for (int run = 0; run < kScales; ++run, codes += kRunBytes) {
      if constexpr (kBits == 4) {
        pair_halves<kRunBytes>(codes, out + kCodesAt + run * kRunBytes);
      } else {
        std::memcpy(out + kCodesAt + run * kRunBytes, codes, kRunBytes);
      }
      std::memcpy(out + kScalesAt + run * kScaleBytes, scale, kScaleBytes);
      column_in_tile += kRun;
      if (column_in_tile == tile_columns) {
        column_in_tile = 0;
        scale += kScaleBytes;
      }
    }
  }
}

// `run` is the number of neighbouring weights that the format gives one scale.
void Planes::check_scales(int run, int bits, int scale_bytes) const {
  const int64_t end = int64_t{part_.first_column} + part_.columns;
  require(tile_.rows > 0 && tile_.columns > 0 && tile_.columns % run == 0,
          "a tile of scales does not fit the format's blocks");
  require(end * bits / 8 <= codes_.bytes.width, "the rows of codes are too short");
  require(part_.last_row() / tile_.rows < scales_->rows &&
              ((end - 1) / tile_.columns + 1) * scale_bytes <= scales_->bytes.width,
          "there are too few scales");
}

template <int kWeights, int kBits, int kScales, int kScaleBytes>
void Planes::choose_layout() {
  check_scales(kWeights / kScales, kBits, kScaleBytes);
  join_ = &Planes::join_blocks<kWeights, kBits, kScales, kScaleBytes>;
}

Planes::Planes(int format, Part part, Plane codes, std::optional<Plane> scales, Tile tile, float row_scale)
    : format_(format), part_(part), codes_(codes), scales_(scales), tile_(tile), row_scale_(row_scale) {
  const Format& layout = kFormats[format];
  require(part.first_row >= 0 && part.row_step > 0 && part.rows > 0 && part.first_column >= 0 && part.columns > 0,
          "a matrix cannot be empty");
  const int block_size = layout.block_size == kFloatBlock ? 1 : layout.block_size;
  require(part.first_column % block_size == 0 && part.columns % block_size == 0, "rows must be whole blocks");
  require(part.last_row() < codes.rows, "there are too few rows of codes");
  if (!scales) {
    require(layout.blocks_bytes(part.first_column) + layout.blocks_bytes(part.columns) <= size_t(codes.bytes.width),
            "the rows of blocks are too short");
    return;
  }
  switch (format) {
    case format_index("MXFP4"):
      choose_layout<32, 4, 1, 1>();
      break;
    case format_index("Q4_0"):
    case format_index("INT4"):
      choose_layout<32, 4, 1, 2>();
      break;
    case format_index("NVFP4"):
      choose_layout<64, 4, 4, 1>();
      break;
    case format_index("F8_32"):
      choose_layout<32, 8, 1, 4>();
      break;
    case format_index("F8_128"):
      choose_layout<128, 8, 1, 4>();
      break;
    case format_index("MXFP8"):
      choose_layout<128, 8, 4, 1>();
      break;
    case format_index("F32"):
      check_scales(1, 8, sizeof(float));
      join_ = &Planes::widen_float8;
      break;
    default:
      require(false, "this format is never stored with its scales apart");
  }
}

void Planes::copy_blocks(int row, std::byte* out) const {
  const Format& layout = kFormats[format_];
  std::memcpy(out, codes_.bytes[row] + layout.blocks_bytes(part_.first_column), layout.blocks_bytes(part_.columns));
}

void Planes::join_row(int row, std::byte* out) const {
  const Format& layout = kFormats[format_];
  (this->*join_)(part_.first_row + row * part_.row_step, out);
  std::memcpy(out + layout.blocks_bytes(part_.columns), &row_scale_, layout.row_scale_bytes());
}

}  // namespace kt
