#pragma once

#include <vector>

#include "ops/rows.h"

namespace kt {

// How an MoE router turns logits into its top-k experts and their weights. The groups are DeepSeek's grouped top-k.
struct RoutingRule {
  bool sigmoid;    // otherwise a softmax over all experts
  bool normalise;  // the chosen weights are made to sum to one
  float scale;     // and are then multiplied by this
  int groups;      // experts are chosen only from the best `active_groups` of this many equal groups
  int active_groups;
  int group_voters;         // a group ranks by the sum of this many of its best experts
  std::vector<float> bias;  // sways the choice but not the weights; may be empty
};

// Ties go to the lower number. Even NaN logits yield distinct, valid experts.
void route(Device& device, const RoutingRule& rule, Rows logits, int tokens, Routing out);

}  // namespace kt
