#pragma once

#include <algorithm>
#include <cstring>
#include <string>

#include "runtime/device.h"

namespace kt {

// A matmul's input rows: int8 groups for quantised weights, padded floats for the others, or both.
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

  // These are valid only until the scratch is next reserved.
  Activations(const Kernels& kernels, Scratch& scratch, Kinds kinds, int rows, int width)
      : Activations(kernels, kinds, width) {
    data_ = scratch.reserve<std::byte>(stride_ * rows);
  }

  // These last as long as the device, and share their memory with all others of this role and layout.
  Activations(Device& device, const std::string& role, Kinds kinds, int tokens, int rows_per_token, int width)
      : Activations(device.kernels, kinds, width) {
    const std::string layout =
        std::to_string(width) + (kinds.quantised ? " int8" : "") + (kinds.floats ? " float" : "");
    data_ = device.workspaces.get(role + " " + layout, {size_t(tokens), size_t(rows_per_token), stride_});
  }

  const int width;

  const std::byte* data() const { return data_; }
  size_t stride() const { return stride_; }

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
  Activations(const Kernels& kernels, Kinds kinds, int width) : width(width), kernels_(kernels) {
    const size_t groups = ceil_div(width, kGroupSize);
    quantised_bytes_ = kinds.quantised ? round_up(groups * sizeof(ActivationGroup), kCacheLine) : 0;
    has_floats_ = kinds.floats;
    // The stride is an odd number of cache lines, or the same column of every row would fall into a few cache sets.
    stride_ = (quantised_bytes_ + (kinds.floats ? groups * kGroupSize * sizeof(float) : 0)) | kCacheLine;
  }

  const Kernels& kernels_;
  size_t quantised_bytes_, stride_;
  bool has_floats_;
  std::byte* data_;
};

}  // namespace kt
