// Copies parts of many matrices into the kernels' layout in one loop, since one expert is too little for many threads.
#pragma once

#include <span>

#include "weights/matrices.h"

namespace kt {

// Whole strips of one matrix of a resident stack.
struct Repacking {
  Matrices* matrices;
  int matrix, first_row, rows;
  RowSource source;
};

void repack(Device& device, std::span<const Repacking> parts);

}  // namespace kt
