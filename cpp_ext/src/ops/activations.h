#pragma once

#include <algorithm>
#include <cstring>

#include "runtime/device.h"

namespace kt {

// A matmul's input rows: int8 groups for quantised weights, padded floats for the others, or both. They live in the
// given Scratch, and so are valid only until it is next reserved.
class Activations {
 public:
  struct Kinds {
    bool quantised = false;
    bool floats = false;

    Kinds& add(const Format& format) {
      (format.quantised ? quantised : floats) = true;
      return *this;
    }
  };

  Activations(const Kernels& kernels, Scratch& scratch, Kinds kinds, int rows, int width) : kernels_(kernels) {
    const size_t groups = ceil_div(width, kGroupSize);
    quantised_bytes_ = kinds.quantised ? round_up(groups * sizeof(ActivationGroup), kCacheLine) : 0;
    has_floats_ = kinds.floats;
    // The stride is an odd number of cache lines, or the same column of every row would fall into a few cache sets.
    stride_ = (quantised_bytes_ + (kinds.floats ? groups * kGroupSize * sizeof(float) : 0)) | kCacheLine;
    data_ = scratch.reserve<std::byte>(stride_ * rows);
  }

  // `first` is a multiple of kGroupSize, and so is `count` when any weights are quantised.
  void set(int row, int first, const float* values, int count) const {
    std::byte* start = data_ + row * stride_;
    if (quantised_bytes_) {
      kernels_.quantise(values, count / kGroupSize, reinterpret_cast<ActivationGroup*>(start) + first / kGroupSize);
    }
    if (has_floats_) {
      float* floats = reinterpret_cast<float*>(start + quantised_bytes_) + first;
      std::fill(std::copy_n(values, count, floats), floats + round_up(count, kFloatBlock), 0.0f);
    }
  }

  const std::byte* get(int row, const Format& format) const {
    return data_ + row * stride_ + (format.quantised ? 0 : quantised_bytes_);
  }

 private:
  const Kernels& kernels_;
  size_t quantised_bytes_, stride_;
  bool has_floats_;
  std::byte* data_;
};

}  // namespace kt
