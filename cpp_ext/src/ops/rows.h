// What operations read and write.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "runtime/device.h"

namespace kt {

// A row per token, in memory that someone else owns.
template <class T>
struct RowsOf {
  T* data;
  size_t stride;
  int width;

  T* operator[](int row) const { return data + row * stride; }
};
using Rows = RowsOf<float>;

// An input that is absent fits any width.
template <class T>
bool has_width(const std::optional<RowsOf<T>>& rows, int width) {
  return !rows || rows->width == width;
}

// For each token, the experts that it goes to and the weight of each.
struct Routing {
  RowsOf<int32_t> experts;
  Rows weights;
};

// For the serial parts of a decode step. The weights that have streamed by since they last ran have emptied the caches,
// and asking for all of a row at once overlaps its misses.
inline void prefetch(const void* data, size_t bytes) {
  for (size_t line = 0; line < bytes; line += kCacheLine)
    __builtin_prefetch(static_cast<const char*>(data) + line, 0, 2);
}

// A step with no more rows than this is taken for a decode step, in which barriers matter.
constexpr int kFewRows = 16;

// Calls body(row) in parallel. A few rows are one task, and wake no other thread.
template <class Body>
void for_each_row(Device& device, int rows, const Body& body) {
  const int rows_per_task = rows <= kFewRows ? kFewRows : std::clamp(rows / device.pool.size(), 1, kFewRows);
  device.pool.for_each(ceil_div(rows, rows_per_task), [&](int task) {
    for (int row = task * rows_per_task; row < std::min(rows, (task + 1) * rows_per_task); ++row) body(row);
  });
}

}  // namespace kt
