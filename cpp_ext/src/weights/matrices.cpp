#include "weights/matrices.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>

#include "weights/deinterleave.h"

namespace kt {

namespace {

template <int kBytes>
void scatter(const std::byte* from, int pieces, std::byte* to, int stride) {
  for (int piece = 0; piece < pieces; ++piece) std::memcpy(to + piece * stride, from + piece * kBytes, kBytes);
}

// The words come first and the odd bytes of a block last, which keeps the words aligned.
void interleave_block(const Format& format, const std::byte* block, int lane, int lanes, std::byte* out) {
  const int words = format.words(), stride = lanes * format.word_bytes;
  const std::byte* body = block + format.lead_bytes;
  if (format.word_bytes == 4) {
    scatter<4>(body, words, out + lane * 4, stride);
  } else {
    scatter<2>(body, words, out + lane * 2, stride);
  }
  const std::byte* odd = format.lead_bytes ? block : body + words * format.word_bytes;
  const int odd_bytes = format.lead_bytes + format.trail_bytes;
  if (odd_bytes == 2) std::memcpy(out + words * stride + lane * 2, odd, 2);
  if (odd_bytes == 1) out[words * stride + lane] = *odd;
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
  sources_.resize(count);
  if (resident) packed_ = device.arena.allocate(strip_bytes() * strips() * count);
}

void Matrices::load(Device& device, int matrix, FileRows source) {
  sources_.at(matrix) = source;
  pack(device, matrix);
}

void Matrices::load(Device& device, int matrix, const Planes& source) {
  if (source.format() != format_ || source.rows() != rows_ || source.columns() != columns_) {
    throw std::invalid_argument("the planes have another format or shape");
  }
  sources_.at(matrix) = source;
  pack(device, matrix);
}

void Matrices::pack(Device& device, int matrix) {
  if (!packed_) return;
  std::byte* out = packed_.get() + strip_bytes() * strips() * matrix;
  device.pool.for_each(strips(), [&](int strip) { interleave(matrix, strip, out + strip * strip_bytes()); });
}

bool Matrices::is_loaded() const {
  return std::ranges::none_of(sources_,
                              [](const Source& source) { return std::holds_alternative<std::monostate>(source); });
}

// A row that had to be joined is valid until this thread asks for another.
const std::byte* Matrices::file_row(int matrix, int row) const {
  if (const auto* rows = std::get_if<FileRows>(&sources_[matrix])) return rows->data + row * rows->stride;
  thread_local Scratch scratch;
  std::byte* joined = scratch.reserve<std::byte>(row_bytes());
  std::get<Planes>(sources_[matrix]).join_row(row, joined);
  return joined;
}

void Matrices::interleave(int matrix, int strip, std::byte* out) const {
  const int lanes = kernels_.panel_rows, block_bytes = format().block_bytes;
  const int rows = std::min(kStripRows, rows_ - strip * kStripRows);
  const int whole_blocks = columns_ / format().block_size;
  if (rows < kStripRows) std::memset(out, 0, strip_bytes());
  for (int row = 0; row < rows; ++row) {
    const std::byte* from = file_row(matrix, strip * kStripRows + row);
    std::byte* to = out + size_t(row / lanes) * blocks_ * block_bytes * lanes;
    for (int block = 0; block < whole_blocks; ++block, from += block_bytes, to += block_bytes * lanes) {
      interleave_block(format(), from, row % lanes, lanes, to);
    }
    if (whole_blocks < blocks_) {
      std::byte padded[kFloatBlock * sizeof(float)] = {};
      std::memcpy(padded, from, row_bytes() % block_bytes);
      interleave_block(format(), padded, row % lanes, lanes, to);
    }
    if (row_scale_bytes_) std::memcpy(out + panels_bytes() + row * sizeof(float), from, sizeof(float));
  }
}

void Matrices::unpack(int matrix, int strip, RowTarget target) const {
  const int first = strip * kStripRows, rows = std::min(kStripRows, rows_ - first), lanes = kernels_.panel_rows;
  std::byte* out = target.data + first * target.stride;
  if (!packed_) {
    for (int row = 0; row < rows; ++row) {
      copy_uncached(out + row * target.stride, file_row(matrix, first + row), target.width);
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

const std::byte* Matrices::locate(int matrix, int strip) const {
  if (!packed_ || strip >= strips()) return nullptr;
  return packed_.get() + (size_t(matrix) * strips() + strip) * strip_bytes();
}

const std::byte* Matrices::fetch(int matrix, int strip) const {
  if (packed_) return locate(matrix, strip);
  thread_local Scratch scratch;
  std::byte* out = scratch.reserve<std::byte>(strip_bytes());
  interleave(matrix, strip, out);
  return out;
}

void Matrices::matmul(int matrix, int strip, const std::byte* const* activations, int tokens, float* out,
                      const std::byte* upcoming) const {
  const std::byte* weights = fetch(matrix, strip);
  kernels_.formats[format_].matmul({weights, upcoming ? upcoming : weights, blocks_}, activations, tokens, out);
  if (!row_scale_bytes_) return;
  float scales[kStripRows];
  std::memcpy(scales, weights + panels_bytes(), sizeof scales);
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
