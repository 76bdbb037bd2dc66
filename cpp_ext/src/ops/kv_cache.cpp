#include "ops/kv_cache.h"

#include <cstring>

#include "ops/checks.h"
#include "ops/kv_rounding.h"

namespace kt {
namespace {

// Writes a row's units down a column of a page.
template <size_t kUnitBytes>
void scatter(const void* row, int units, int offset, void* page) {
  for (int unit = 0; unit < units; ++unit) {
    std::memcpy(static_cast<std::byte*>(page) + (unit * kPageSize + offset) * kUnitBytes,
                static_cast<const std::byte*>(row) + unit * kUnitBytes, kUnitBytes);
  }
}

// A float16's fields, moved to their places in a float, are 2^112 times too small. An infinity is never stored.
float from_half(Half bits) {
  const float value = std::bit_cast<float>((bits & 0x8000u) << 16 | (bits & 0x7fffu) << 13) * 0x1p112f;
  return (bits & 0x7fff) > 0x7c00 ? NAN : value;
}

float from_bfloat(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

}  // namespace

KvCache::KvCache(int group, int pages, int heads, KvFormat format, int window)
    : LayerPages(group), KvFormat(format), heads(heads), window(window) {
  require(std::min({heads, key_size, value_size}) > 0, "a cache cannot be empty");
  require(window >= 0, "a window cannot be negative");
  require(std::max(key_size, value_size) <= kMaxHeadSize, "attention heads are limited to 1024 values");
  require(!latent || (value_size % 16 == 0 && value_size <= key_size),
          "a latent value must be a multiple of 16, and part of its key");
  value_scales_offset_ = kPageSize * key_scales() * sizeof(uint16_t);
  keys_offset_ = value_scales_offset_ + (latent ? 0 : kPageSize * value_scales() * sizeof(uint16_t));
  values_offset_ = keys_offset_ + kPageSize * key_stride() * code_bytes();
  head_bytes_ = values_offset_ + (latent ? 0 : kPageSize * value_stride() * code_bytes());
  allocate(pages, head_bytes_ * heads);
}

void KvCache::store(const Kernels& kernels, int page_id, int offset, int head, const float* key,
                    const float* value) const {
  if (type == KvType::kInt8) return store_codes<int8_t>(kernels, page_id, offset, head, key, value);
  if (type == KvType::kInt16) return store_codes<int16_t>(kernels, page_id, offset, head, key, value);
  Half row[kMaxHeadSize];
  round_key(kernels, *this, key, row);
  scatter<sizeof(Half)>(row, key_size, offset, field<Half>(page_id, head, keys_offset_));
  if (!latent) round_value(kernels, *this, value, field<Half>(page_id, head, values_offset_) + offset * value_stride());
}

template <class Code>
void KvCache::store_codes(const Kernels& kernels, int page_id, int offset, int head, const float* key,
                          const float* value) const {
  uint16_t row[kMaxRowUnits];
  round_key(kernels, *this, key, row);
  scatter<2 * sizeof(Code)>(row, key_stride() / 2, offset, field<Code>(page_id, head, keys_offset_));
  scatter<2>(row + key_codes_bytes(*this) / 2, key_scales(), offset, field<uint16_t>(page_id, head, 0));
  if (latent) return;
  round_value(kernels, *this, value, row);
  Code* values = field<Code>(page_id, head, values_offset_) + value_place(offset, 0);
  for (int index = 0, end = value_size; index < end; ++index) {
    values[value_place(0, index)] = reinterpret_cast<const Code*>(row)[index];
  }
  scatter<2>(row + value_codes_bytes(*this) / 2, value_scales(), offset,
             field<uint16_t>(page_id, head, value_scales_offset_));
}

void KvCache::read_key(int page_id, int offset, int head, float* key) const {
  const uint16_t* scales = field<uint16_t>(page_id, head, 0) + offset;
  for (int first = 0; first < key_size; first += key_group(), scales += kPageSize) {
    for (int index = first; index < std::min(first + key_group(), key_size); ++index) {
      const int pair_place = (index / 2 * kPageSize + offset) * 2 + index % 2;
      if (type == KvType::kInt16) {
        key[index] = field<int16_t>(page_id, head, keys_offset_)[pair_place] * from_bfloat(*scales);
      } else if (type == KvType::kInt8) {
        key[index] = field<int8_t>(page_id, head, keys_offset_)[pair_place] * from_half(*scales);
      } else {
        key[index] = from_half(field<Half>(page_id, head, keys_offset_)[index * kPageSize + offset]);
      }
    }
  }
}

Segment KvCache::gather(const Kernels& kernels, std::span<const int32_t> page_ids, int first, int end, int head) const {
  thread_local Scratch scratch;
  const int page_halves = latent && !is_integer() ? kPageSize * value_size : 0;
  Half* const transposed = scratch.reserve<Half>(kSegmentPages * page_halves);

  Segment segment{.format = *this, .value_pitch = value_stride()};
  for (int index = first; index < end; ++index) {
    const int page_id = page_ids[index];
    segment.key_scales[index] = field<uint16_t>(page_id, head, 0);
    segment.value_scales[index] = field<uint16_t>(page_id, head, value_scales_offset_);
    segment.keys[index] = field<void>(page_id, head, keys_offset_);
    segment.values[index] = field<void>(page_id, head, values_offset_);
    if (page_halves) {
      kernels.transpose_page(field<Half>(page_id, head, keys_offset_), value_size, transposed + index * page_halves);
      segment.values[index] = transposed + index * page_halves;
    }
    if (index + kSegmentPages >= int(page_ids.size())) continue;
    const std::byte* upcoming = field<std::byte>(page_ids[index + kSegmentPages], head, 0);
    for (size_t line = 0; line < keys_offset_; line += kCacheLine) __builtin_prefetch(upcoming + line, 0, 2);
    segment.upcoming[index] = upcoming + keys_offset_;
  }
  return segment;
}

void store_keys_and_values(Device& device, const KvCache& cache, const Batch& batch, Rows keys, Rows values,
                           std::span<uint8_t> is_finite) {
  for_each_row(device, batch.tokens.size(), [&](int token) {
    // The check comes before rounding, which would hide an infinity by saturating it.
    if (!all_finite(keys[token], keys.width) || (!cache.latent && !all_finite(values[token], values.width))) {
      is_finite[token] = false;
    }
    const int position = batch.positions[token];
    const int page = cache.table(batch.chunk_at(token))[position / kPageSize];
    for (int head = 0; head < cache.heads; ++head) {
      cache.store(device.kernels, page, position % kPageSize, head, keys[token] + head * cache.key_size,
                  cache.latent ? nullptr : values[token] + head * cache.value_size);
    }
  });
}

}  // namespace kt
