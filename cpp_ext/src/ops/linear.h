#pragma once

#include <memory>
#include <vector>

#include "ops/rows.h"
#include "weights/matrices.h"

namespace kt {

struct Projection {
  std::shared_ptr<Matrices> weights;
  std::vector<float> bias;  // may be empty
  Rows out;
};

// The matmuls of x with each projection, for which x is quantised only once. All have the same columns and count.
//
// A stack of several matrices is a batched matmul with one matrix for each head of x, as MLA's absorbed projections
// need. Whatever a head holds beyond the matrices' columns is passed through, and follows that head's output.
void linear(Device& device, Rows x, int tokens, const std::vector<Projection>& projections);

}  // namespace kt
