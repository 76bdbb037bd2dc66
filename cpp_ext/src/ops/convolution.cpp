#include "ops/convolution.h"

#include "ops/checks.h"

namespace kt {
namespace {

constexpr int kMaxTaps = 16;
// How far ahead input rows are prefetched. They are too far apart for the hardware's prefetcher to follow.
constexpr int kRowsAhead = 4;

}  // namespace

Convolution::Convolution(int group, int slots, int taps, std::span<const float> weights)
    : LayerPages(group), taps(taps), channels(weights.size() / std::max(taps, 1)) {
  require(taps > 0 && taps <= kMaxTaps && weights.size() % taps == 0, "a convolution must have 1 to 16 whole taps");
  for (int first = 0; first < channels; first += kBlock) {
    for (int tap = 0; tap < taps; ++tap) {
      for (int channel = first; channel < std::min(first + kBlock, channels); ++channel) {
        weights_.push_back(weights[channel * taps + tap]);
      }
    }
  }
  allocate(slots, (taps - 1) * channels * sizeof(float));
}

void Convolution::apply(const Kernels& kernels, const Chunk& chunk, int block, Rows x, Rows out) const {
  thread_local std::vector<float> earlier;  // a copy, since the slot may be among those that are written
  const int first = block * kBlock, size = std::min(kBlock, channels - first), lag = taps - 1;
  const auto state = [&](int slot) { return reinterpret_cast<float*>(page(slot)) + first * lag; };
  earlier.assign(lag * size, 0.0f);
  if (chunk.start) std::copy_n(state(table(chunk)[0]), earlier.size(), earlier.data());
  const auto input = [&](int token) {
    return token < 0 ? &earlier[(token + lag) * size] : x[chunk.first_row + token] + first;
  };

  for (int token = 0; token < chunk.count; ++token) {
    const float* upcoming = input(std::min(token + kRowsAhead, chunk.count - 1));
    for (int index = 0; index < size; index += kCacheLine / sizeof(float)) __builtin_prefetch(upcoming + index);
    const float* inputs[kMaxTaps];
    for (int tap = 0; tap <= lag; ++tap) inputs[tap] = input(token - lag + tap);
    kernels.convolve(inputs, &weights_[first * taps], taps, size, out[chunk.first_row + token]);
  }
  for (const auto& [count, slot] : chunk.kept_states) {
    float* kept = state(slot);
    for (int token = count - lag; token < count; ++token) kept = std::copy_n(input(token), size, kept);
  }
}

void convolve(Device& device, const Convolution& convolution, const Batch& batch, Rows x, Rows out) {
  const int chunks = batch.chunks.size();
  device.pool.for_each(ceil_div(convolution.channels, Convolution::kBlock) * chunks, [&](int task) {
    const int block = task / chunks;
    convolution.apply(device.kernels, batch.chunks[task % chunks], block, x,
                      {out.data + block * Convolution::kBlock, out.stride});
  });
}

}  // namespace kt
