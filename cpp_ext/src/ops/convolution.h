#pragma once

#include "ops/pages.h"
#include "ops/rows.h"

namespace kt {

// One layer's depthwise causal conv1d, followed by SiLU. It owns the weights, and the slots of convolution state.
//
// The channels go in blocks, of which the last may be narrower. A slot is float32, and holds for each block its last
// taps - 1 inputs, oldest first.
class Convolution : public LayerPages {
 public:
  static constexpr int kBlock = 128;

  // `weights` is [channel][tap], the oldest input's tap first.
  Convolution(int group, int slots, int taps, std::span<const float> weights);

  const int taps, channels;

  // Convolves one block of the chunk's rows of x into the start of those rows of `out`, and writes its kept states.
  void apply(const Kernels& kernels, const Chunk& chunk, int block, Rows x, Rows out) const;

 private:
  std::vector<float> weights_;  // [block][tap][channel]
};

void convolve(Device& device, const Convolution& convolution, const Batch& batch, Rows x, Rows out);

}  // namespace kt
