#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "ops/schedule.h"
#include "weights/matrices.h"

namespace kt {

// Added to the outputs of the three projections. Each is [expert][row].
struct ExpertBiases {
  std::vector<float> gate, up, down;
};

// A stack of SwiGLU MLPs: down(silu(gate x) * up x). A dense layer is a stack of one.
struct ExpertLayer {
  std::shared_ptr<Matrices> gate, up, down;
  int first_expert = 0;  // the model's number for the first one held here; others are someone else's work
  std::shared_ptr<const ExpertBiases> biases;  // may be null
  std::optional<Clamp> clamp;
  bool is_gelu = false;  // in place of SiLU, where there is no clamp
  int expert_step = 1;   // between the model's numbers for two that follow each other here
};

// out = the weighted sum of each token's experts, added in the order of their numbers.
// Without a routing, every token goes to the first expert with weight one.
// An expert that is not held here, such as -1, adds nothing. If `is_counted`, the time and the bytes of the experts
// that were used are added to the step's costs.
void record_experts(Schedule& schedule, const ExpertLayer& layer, Rows x, std::optional<Routing> routing, Rows out,
                    bool is_counted);

// The same at once, for several stacks, which hold different experts of one layer and differ only in their inner size.
// The sum takes the stacks in turn. Returns the bytes of the experts that were used.
size_t run_experts(Device& device, std::span<const ExpertLayer> stacks, Rows x, int tokens, const Routing* routing,
                   Rows out);

}  // namespace kt
