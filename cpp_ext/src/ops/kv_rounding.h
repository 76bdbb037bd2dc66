// Rounds one head of one token to a cache's type. The result is a row: its float16 values, or its codes and then their
// scales.
#pragma once

#include "kernels/kernels.h"

namespace kt {

// Enough for any row, in 16-bit units.
constexpr int kMaxRowUnits = kMaxHeadSize + kMaxHeadSize / 16;

constexpr size_t key_codes_bytes(const KvFormat& format) { return format.key_stride() * format.code_bytes(); }
constexpr size_t value_codes_bytes(const KvFormat& format) {
  return (format.is_integer() ? round_up(format.value_size, 2) : format.value_size) * format.code_bytes();
}
constexpr size_t key_row_bytes(const KvFormat& format) { return key_codes_bytes(format) + 2 * format.key_scales(); }
constexpr size_t value_row_bytes(const KvFormat& format) {
  return value_codes_bytes(format) + 2 * format.value_scales();
}

// float16 and int8 saturate what is too large for them.
void round_key(const Kernels& kernels, const KvFormat& format, const float* key, void* row);
void round_value(const Kernels& kernels, const KvFormat& format, const float* value, void* row);

// For either integer cache, a query is int16 codes in the keys' groups, and their scales.
constexpr int query_row_units(const KvFormat& format) { return format.key_stride() + format.key_scales(); }
void round_query(const Kernels& kernels, const KvFormat& format, const float* query, int16_t* row);

}  // namespace kt
