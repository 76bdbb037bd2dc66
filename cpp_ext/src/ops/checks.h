#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <span>
#include <stdexcept>

namespace kt {

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

inline bool all_below(std::span<const int32_t> values, int limit) {
  return std::ranges::all_of(values, [limit](int32_t value) { return value >= 0 && value < limit; });
}

inline bool all_finite(const float* values, int count) {
  // Only an exponent of all ones carries into the sign. Unlike std::isfinite, this loop is vectorised.
  uint32_t carries = 0;
  for (int index = 0; index < count; ++index) {
    carries |= (std::bit_cast<uint32_t>(values[index]) & 0x7f800000) + 0x00800000;
  }
  return carries >> 31 == 0;
}

}  // namespace kt
