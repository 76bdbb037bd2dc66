#include "ops/kv_rounding.h"

#include <algorithm>

namespace kt {
namespace {

// Larger values saturate in an int8 cache. 515.5 is the largest float16 scale at which a code of 127 fits float16.
constexpr float kLargestInt8Value = 127 * 515.5f;

void round_to_int8(const Kernels& kernels, const float* x, int count, int8_t* codes) {
  Half* scales = reinterpret_cast<Half*>(codes + round_up(count, 2));
  for (int first = 0; first < count; first += kGroupSize) {
    const int size = std::min(kGroupSize, count - first);
    float padded[kGroupSize] = {};
    for (int index = 0; index < size; ++index) {
      padded[index] = std::clamp(x[first + index], -kLargestInt8Value, kLargestInt8Value);
    }
    ActivationGroup group;
    kernels.quantise(padded, 1, &group);
    std::copy_n(group.values, round_up(size, 2), codes + first);
    kernels.to_half(&group.scale, 1, scales++);
  }
}

// The first `value_size` of them will be read as values.
void round_to_int16(const Kernels& kernels, const float* x, int count, int group_size, int value_size, int16_t* codes) {
  int16_t* scales = codes + round_up(count, 2);
  scales[-1] = 0;  // pads an odd count
  for (int first = 0; first < count; first += group_size) {
    const int largest = first < value_size ? kLargestValueCode : kLargestCode;
    *scales++ = kernels.to_int16(x + first, std::min(group_size, count - first), largest, codes + first);
  }
}

void round_row(const Kernels& kernels, KvType type, const float* x, int count, int group_size, int value_size,
               void* row) {
  switch (type) {
    case KvType::kFloat16:
      return kernels.to_half(x, count, static_cast<Half*>(row));
    case KvType::kInt8:
      return round_to_int8(kernels, x, count, static_cast<int8_t*>(row));
    case KvType::kInt16:
      return round_to_int16(kernels, x, count, group_size, value_size, static_cast<int16_t*>(row));
  }
}

}  // namespace

void round_key(const Kernels& kernels, const KvFormat& format, const float* key, void* row) {
  round_row(kernels, format.type, key, format.key_size, format.key_group(), format.latent ? format.value_size : 0, row);
}

void round_value(const Kernels& kernels, const KvFormat& format, const float* value, void* row) {
  if (format.value_size == 0) return;
  round_row(kernels, format.type, value, format.value_size, format.value_group(), format.value_size, row);
}

void round_query(const Kernels& kernels, const KvFormat& format, const float* query, int16_t* row) {
  round_to_int16(kernels, query, format.key_size, format.key_group(), 0, row);
}

}  // namespace kt
