// Copies matrices out of the kernels' layout and back into the file's, for a GPU to fetch.
#pragma once

#include <span>
#include <vector>

#include "weights/matrices.h"

namespace kt {

// Some matrices of a stack, and where each goes. Entry i of `which` goes `i * matrix_stride` bytes after `first`.
struct Unpacking {
  const Matrices* matrices;
  std::vector<int> which;  // a number that is not in the stack leaves its place as it is
  RowTarget first;
  size_t matrix_stride;
};

// The pool's threads do this between their loops, so another thread may call it while operations run on the device.
void unpack(Device& device, std::span<const Unpacking> parts, bool caller_helps);

}  // namespace kt
