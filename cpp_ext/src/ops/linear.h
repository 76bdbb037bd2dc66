#pragma once

#include <memory>
#include <vector>

#include "ops/activations.h"
#include "ops/schedule.h"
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
void record_linear(Schedule& schedule, Rows x, const std::vector<Projection>& projections);

// x in the forms that matmuls read. The stage that makes them is left out if they are still there from another matmul.
Activations record_inputs(Schedule& schedule, Rows x, Activations::Kinds kinds);

}  // namespace kt
