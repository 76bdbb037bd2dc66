#pragma once

#include <optional>
#include <span>
#include <vector>

#include "ops/convolution.h"
#include "ops/schedule.h"

namespace kt {

struct DeltaShape {
  int key_heads, value_heads, key_size, value_size;
  bool heads_are_tiled;  // value head h reads key head h % key_heads; otherwise neighbours share one

  // The input's heads are all queries, then all keys, then all values.
  int heads() const { return 2 * key_heads + value_heads; }
  int head_size(int head) const { return head < 2 * key_heads ? key_size : value_size; }
  size_t first_channel(int head) const {
    const int earlier_values = std::max(head - 2 * key_heads, 0);
    return size_t(head - earlier_values) * key_size + size_t(earlier_values) * value_size;
  }
  size_t channels() const { return first_channel(heads()); }
};

// One layer's gated delta rule. It owns the weights, and the slots of recurrent state.
//
// A slot is float32. It holds each value head's state, as tiles of [key_size][kStateColumns] of which the last may
// be narrower.
class DeltaRule : public LayerPages {
 public:
  // `decay_rates` has a value for each value head. So has `dt_bias`, or for Kimi delta attention (KDA) one for each key
  // channel of each. `GatedDeltaNet` in ktcore/description/mixers.py defines the floor.
  DeltaRule(int group, int slots, DeltaShape shape, std::vector<float> decay_rates, std::vector<float> dt_bias,
            std::optional<float> decay_floor = std::nullopt);

  const DeltaShape shape;

  int decays_per_head() const { return dt_bias_.size() / shape.value_heads; }
  // One head's decays, from a token's whole row of dt.
  void decays(const Kernels& kernels, int value_head, const float* dt, float* out) const;

  float* state(int slot, int value_head, int column) const {
    return reinterpret_cast<float*>(page(slot)) + (size_t(value_head) * shape.value_size + column) * shape.key_size;
  }

 private:
  std::vector<float> decay_rates_, dt_bias_;
  std::optional<float> decay_floor_;
};

struct DeltaInputs {
  Rows mixed;     // the queries, keys and values, in DeltaShape's order
  Rows dt, beta;  // as wide as the rule's dt_bias, and one for each value head before its sigmoid
  // If set, `mixed` goes through it first, in the same pass. Each of its blocks must be one head.
  std::shared_ptr<Convolution> convolution;
};

// The gated delta rule, from each chunk's state, writing the states that it keeps.
// Clears a token's entry in the step's `finite_rows` if its output has a NaN or an infinity, as it does whenever its
// state has.
void record_delta_rule(Schedule& schedule, std::shared_ptr<DeltaRule> rule, const DeltaInputs& inputs, Rows out);

}  // namespace kt
