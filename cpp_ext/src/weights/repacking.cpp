#include "weights/repacking.h"

#include <utility>
#include <vector>

#include "ops/checks.h"

namespace kt {

void repack(Device& device, std::span<const Repacking> parts) {
  std::vector<std::pair<const Repacking*, int>> strips;
  for (const Repacking& part : parts) {
    require(part.matrices->is_resident(), "the matrices stay in their file");
    part.matrices->check(part.matrix, part.first_row, part.rows, part.source);
    for (int row = 0; row < part.rows; row += kStripRows)
      strips.emplace_back(&part, (part.first_row + row) / kStripRows);
  }
  device.pool.for_each(strips.size(), [&](int task) {
    const auto [part, strip] = strips[task];
    part->matrices->pack(part->matrix, strip, part->source, part->first_row);
  });
}

}  // namespace kt
