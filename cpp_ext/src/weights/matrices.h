// Weights in the layout that the kernels read.
//
// Rows are grouped in panels, as many as the instruction set has lanes to give them. Within a panel, each
// word of a block is followed by the same word of the other rows. One vector load thus fetches the same
// field of many rows, a lane only ever sums its own row, and the order of that sum depends on nothing
// else. The codes and scales are the file's own, moved but never changed. If a format has row scales, they follow the
// strip's panels.
#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <variant>
#include <vector>

#include "runtime/device.h"
#include "weights/format.h"
#include "weights/planes.h"

namespace kt {

// Rows as a file holds them.
struct FileRows {
  const std::byte* data = nullptr;
  size_t stride = 0;
};

using RowSource = std::variant<FileRows, Planes>;

// Where a matrix's rows go, as a file holds them. `width` is a row's bytes, with or without its row scale.
struct RowTarget {
  std::byte* data;
  size_t stride;
  size_t width;
};

// A stack of equal matrices: the experts or heads of a layer, or just one. If resident it owns an interleaved copy of
// them, and otherwise it only points into the caller's file mapping.
class Matrices {
 public:
  // With `resident` false nothing is copied, and strips are interleaved from the file each time they are used.
  Matrices(Device& device, int format, int count, int rows, int columns, bool resident);

  // Unless resident, `source` must outlive this object.
  void load(Device& device, int matrix, FileRows source) { load_from(device, matrix, source); }
  void load(Device& device, int matrix, const Planes& source) { load_from(device, matrix, source); }

  // The steps of `load` for a resident stack, so that one loop can fill parts of many. `source` starts at `first_row`
  // of the matrix. `check` throws unless its rows are whole strips, each of which may then be packed on any thread.
  void check(int matrix, int first_row, int rows, const RowSource& source) const;
  void pack(int matrix, int strip, const RowSource& source, int first_row);

  const Format& format() const { return kFormats[format_]; }
  int count() const { return count_; }
  int rows() const { return rows_; }
  int columns() const { return columns_; }
  int strips() const { return strips_; }
  size_t row_bytes() const { return format().row_bytes(columns_); }
  bool is_resident() const { return packed_ != nullptr; }
  // Whether every matrix has memory behind it. A resident stack may be recorded in a program, and filled afterwards.
  bool is_loaded() const;

  // A strip's address, as a hint for prefetching. It is null if the weights are not resident, or past the last strip.
  const std::byte* locate(int matrix, int strip) const {
    return packed_ && strip < strips_ ? packed_strip(matrix, strip) : nullptr;
  }

  // One strip times at most kTokenBlock tokens, into out[token * kStripRows + row]. `activations` has each token's row
  // as Activations prepares it for this format, and `upcoming` is the strip to prefetch.
  void matmul(int matrix, int strip, const std::byte* const* activations, int tokens, float* out,
              const std::byte* upcoming) const {
    const std::byte* weights = fetch(matrix, strip);
    kernels_.formats[format_].matmul({weights, upcoming ? upcoming : weights, blocks_}, activations, tokens, out);
    if (row_scale_bytes_) apply_row_scales(weights, tokens, out);
  }

  void dequantise_row(int row, float* out) const;

  // The inverse of `load` for one strip, written with `copy_uncached`. Any thread may call it at any time.
  void unpack(int matrix, int strip, RowTarget target) const;

 private:
  size_t panels_bytes() const { return size_t(blocks_) * format().block_bytes * kStripRows; }
  std::byte* packed_strip(int matrix, int strip) const {
    return packed_.get() + (size_t(matrix) * strips_ + strip) * strip_bytes_;
  }
  void load_from(Device& device, int matrix, const RowSource& source);
  const std::byte* fetch(int matrix, int strip) const {
    return packed_ ? packed_strip(matrix, strip) : interleave_in_scratch(sources_[matrix].value(), 0, strip);
  }
  const std::byte* interleave_in_scratch(const RowSource& source, int first_row, int strip) const;
  void apply_row_scales(const std::byte* strip, int tokens, float* out) const;

  const Kernels& kernels_;
  int format_, count_, rows_, columns_, blocks_, strips_;
  size_t row_scale_bytes_, strip_bytes_;
  std::shared_ptr<std::byte> packed_;
  std::vector<std::optional<RowSource>> sources_;  // empty if resident
};

}  // namespace kt
