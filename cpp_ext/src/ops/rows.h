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
