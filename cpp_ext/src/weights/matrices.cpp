#include "weights/matrices.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>

#include "ops/checks.h"
#include "weights/interleave.h"

namespace kt {

namespace {

// The rows from `first` on, up to kTileRows of them. Rows that had to be joined or padded are valid until this thread
// asks for others. `padded_bytes` is a row's length with its last block filled up.
FileRows tile_rows(const RowSource& source, int first, int count, size_t row_bytes, size_t padded_bytes) {
  const auto* rows = std::get_if<FileRows>(&source);
  if (rows && count == kTileRows && row_bytes == padded_bytes) return {rows->data + first * rows->stride, rows->stride};
  thread_local Scratch scratch;
  std::byte* joined = scratch.reserve<std::byte>(kTileRows * padded_bytes);
  for (int row = 0; row < count; ++row) {
    std::byte* out = joined + row * padded_bytes;
    if (rows) {
      std::memcpy(out, rows->data + (first + row) * rows->stride, row_bytes);
    } else {
      std::get<Planes>(source).join_row(first + row, out);
    }
    std::memset(out + row_bytes, 0, padded_bytes - row_bytes);
  }
  std::memset(joined + count * padded_bytes, 0, (kTileRows - count) * padded_bytes);
  return {joined, padded_bytes};
}

}  // namespace

Matrices::Matrices(Device& device, int format, int count, int rows, int columns, bool resident)
    : kernels_(device.kernels),
      format_(format),
      count_(count),
      rows_(rows),
      columns_(columns),
      row_scale_bytes_(kFormats[format].row_scale_bytes()) {
  const int block_size = kFormats[format].block_size;
  if (count < 1 || rows < 1 || columns < 1) throw std::invalid_argument("a matrix cannot be empty");
  if (block_size != kFloatBlock && columns % block_size) throw std::invalid_argument("rows must be whole blocks");
  blocks_ = ceil_div(columns, block_size);
  strips_ = ceil_div(rows, kStripRows);
  strip_bytes_ = panels_bytes() + row_scale_bytes_ * kStripRows;
  if (resident) {
    packed_ = device.arena.allocate(strip_bytes_ * strips_ * count);
  } else {
    sources_.resize(count);
  }
}

void Matrices::load_from(Device& device, int matrix, const RowSource& source) {
  check(matrix, 0, rows_, source);
  if (packed_) {
    device.pool.for_each(strips(), [&](int strip) { pack(matrix, strip, source, 0); });
  } else {
    sources_[matrix] = source;
  }
}

void Matrices::check(int matrix, int first_row, int rows, const RowSource& source) const {
  const int64_t end = int64_t{first_row} + rows;
  require(matrix >= 0 && matrix < count_, "the stack has no such matrix");
  require(first_row >= 0 && first_row % kStripRows == 0 && rows > 0 && end <= rows_ &&
              (end == rows_ || end % kStripRows == 0),
          "the rows are not whole strips of the matrix");
  const auto* planes = std::get_if<Planes>(&source);
  require(!planes || (planes->format() == format_ && planes->rows() == rows && planes->columns() == columns_),
          "the planes have another format or shape");
}

// Interleaving writes each line of a strip in several passes. So it is done in the cache, and RAM is then only written.
void Matrices::pack(int matrix, int strip, const RowSource& source, int first_row) {
  copy_uncached(packed_strip(matrix, strip), interleave_in_scratch(source, first_row, strip), strip_bytes_);
  fence_uncached_copies();
}

bool Matrices::is_loaded() const {
  return std::ranges::all_of(sources_, [](const auto& source) { return source.has_value(); });
}

// The result is valid until this thread's next call.
const std::byte* Matrices::interleave_in_scratch(const RowSource& source, int first_row, int strip) const {
  thread_local Scratch scratch;
  std::byte* out = scratch.reserve<std::byte>(strip_bytes_);
  const int lanes = kernels_.panel_rows, rows = std::min(kStripRows, rows_ - strip * kStripRows);
  const size_t blocks_bytes = size_t(blocks_) * format().block_bytes;
  if (rows < kStripRows) std::memset(out, 0, strip_bytes_);
  for (int row = 0; row < rows; row += kTileRows) {
    const FileRows tile = tile_rows(source, strip * kStripRows - first_row + row, std::min(kTileRows, rows - row),
                                    row_bytes(), blocks_bytes + row_scale_bytes_);
    const int lane = row % lanes;
    interleave_tile(format_, tile.data, tile.stride, blocks_, lane, lanes, out + (row - lane) * blocks_bytes);
    for (int each = 0; row_scale_bytes_ && each < kTileRows; ++each) {
      const std::byte* scale = tile.data + each * tile.stride + blocks_bytes;
      std::memcpy(out + panels_bytes() + (row + each) * sizeof(float), scale, sizeof(float));
    }
  }
  return out;
}

void Matrices::unpack(int matrix, int strip, RowTarget target) const {
  const int first = strip * kStripRows, rows = std::min(kStripRows, rows_ - first), lanes = kernels_.panel_rows;
  std::byte* out = target.data + first * target.stride;
  if (!packed_) {
    for (int row = 0; row < rows; row += kTileRows) {
      const int count = std::min(kTileRows, rows - row);
      const FileRows tile = tile_rows(*sources_[matrix], first + row, count, row_bytes(), row_bytes());
      for (int each = 0; each < count; ++each) {
        copy_uncached(out + (row + each) * target.stride, tile.data + each * tile.stride, target.width);
      }
    }
    return;
  }
  // A panel is turned into rows in the cache, so that RAM is both read and written in order.
  const size_t blocks_bytes = size_t(blocks_) * format().block_bytes, stride = blocks_bytes + row_scale_bytes_;
  const std::byte* packed = locate(matrix, strip);
  thread_local Scratch scratch;
  std::byte* joined = scratch.reserve<std::byte>(lanes * stride);
  for (int row = 0; row < rows; row += lanes, out += lanes * target.stride) {
    const int count = std::min(lanes, rows - row);
    deinterleave(format_, packed + row * blocks_bytes, lanes, blocks_, joined, stride);
    for (int lane = 0; row_scale_bytes_ && lane < count; ++lane) {
      const std::byte* scale = packed + panels_bytes() + (row + lane) * sizeof(float);
      std::memcpy(joined + lane * stride + blocks_bytes, scale, sizeof(float));
    }
    if (target.stride == stride && target.width == stride) {
      copy_uncached(out, joined, count * stride);
      continue;
    }
    for (int lane = 0; lane < count; ++lane) {
      copy_uncached(out + lane * target.stride, joined + lane * stride, target.width);
    }
  }
}

void Matrices::apply_row_scales(const std::byte* strip, int tokens, float* out) const {
  float scales[kStripRows];
  std::memcpy(scales, strip + panels_bytes(), sizeof scales);
  for (int token = 0; token < tokens; ++token) {
    for (int row = 0; row < kStripRows; ++row) out[token * kStripRows + row] *= scales[row];
  }
}

void Matrices::dequantise_row(int row, float* out) const {
  const std::byte* strip = fetch(0, row / kStripRows);
  kernels_.formats[format_].dequantise_row(strip, row % kStripRows, columns_, out);
  if (!row_scale_bytes_) return;
  float scale;
  std::memcpy(&scale, strip + panels_bytes() + row % kStripRows * sizeof scale, sizeof scale);
  for (int column = 0; column < columns_; ++column) out[column] *= scale;
}

}  // namespace kt
