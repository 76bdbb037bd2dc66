#include "weights/unpacking.h"

#include <algorithm>

namespace kt {
namespace {

// A thread that is in a task joins the device's next loop late, by the time that it takes to copy this much.
constexpr size_t kTaskBytes = 64 << 10;

struct Task {
  const Unpacking* part;
  int place, first_strip, end_strip;
};

std::vector<Task> list_tasks(std::span<const Unpacking> parts) {
  std::vector<Task> tasks;
  for (const Unpacking& part : parts) {
    const Matrices& matrices = *part.matrices;
    const int step = ceil_div(kTaskBytes, kStripRows * matrices.row_bytes());
    for (int place = 0; place < int(part.which.size()); ++place) {
      if (part.which[place] < 0 || part.which[place] >= matrices.count()) continue;
      for (int strip = 0; strip < matrices.strips(); strip += step) {
        tasks.push_back({&part, place, strip, std::min(strip + step, matrices.strips())});
      }
    }
  }
  return tasks;
}

}  // namespace

void unpack(Device& device, std::span<const Unpacking> parts, bool caller_helps) {
  const std::vector<Task> tasks = list_tasks(parts);
  device.pool.for_each_when_idle(tasks.size(), caller_helps, [&](int index) {
    const auto& [part, place, first_strip, end_strip] = tasks[index];
    RowTarget target = part->first;
    target.data += place * part->matrix_stride;
    for (int strip = first_strip; strip < end_strip; ++strip) part->matrices->unpack(part->which[place], strip, target);
    fence_uncached_copies();
  });
}

}  // namespace kt
