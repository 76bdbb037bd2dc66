// The pieces that operations are recorded as. A Schedule packs them into as few parallel loops as their data allows.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "ops/batch.h"
#include "ops/costs.h"
#include "ops/rows.h"

namespace kt {

// What differs from one replay of a recording to the next.
struct Step {
  Device& device;
  const Batch* batch;  // null once the output rows have been selected
  int rows;
  Costs& costs;
  std::span<uint8_t> finite_rows;
};

// One of several equal spans of every row, such as a head.
struct Part {
  int index = 0;
  int count = 1;

  // The part's share of `total` things, which `count` divides.
  int first(int total) const { return total / count * index; }
  int size(int total) const { return total / count; }
  Rows of(Rows rows) const { return {rows.data + first(rows.width), rows.stride, size(rows.width)}; }
};

// Memory that a stage touches, named by its start. Two buffers must be the same, or not overlap.
struct Use {
  const void* data;
  bool is_written;
  bool is_by_part;  // each part of the stage touches only the same part of this

  Use by_part() const { return {data, is_written, true}; }
};

inline Use reads(const void* data) { return {data, false, false}; }
inline Use writes(const void* data) { return {data, true, false}; }

// A light stage, such as a norm, has `run`. It is not worth a barrier of its own, unless there are many rows.
// A heavy stage, such as a matmul, has `count_tasks` and `run_tasks`, and always runs in a parallel loop.
struct Stage {
  std::vector<Use> uses;  // if there are none, it may touch anything
  int parts = 1;          // the most that it can be cut into; any divisor of this will do too
  std::function<void(Step&, Part)> run;
  // Called on one thread before the tasks. With few rows, each part is the same number of consecutive tasks.
  std::function<int(Step&)> count_tasks;
  std::function<void(Step&, int begin, int end)> run_tasks;
  double Costs::* seconds = nullptr;  // where its time is counted, if anywhere
};

// Makes `run_tasks` from body(step, task). A task's weights flush the first-level cache, so each pointer that is
// followed between two tasks is a miss, during which nothing is prefetched. A run of tasks follows those to the body
// only once.
template <class Body>
auto each_task(Body body) {
  return [body](Step& step, int begin, int end) {
    for (int task = begin; task < end; ++task) body(step, task);
  };
}

// The parts of a row whose values are independent. They are whole strips, so no kernel treats one's end as a tail.
inline int strips_of(int width) { return width % kStripRows ? 1 : width / kStripRows; }

}  // namespace kt
