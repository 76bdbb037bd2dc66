#include "ops/sparse_cache.h"

#include <cstring>

#include "ops/checks.h"
#include "ops/kv_rounding.h"

namespace kt {
namespace {

// From `offset` in each row to the layout of a page.
void gather_scales(const void* const* rows, size_t offset, int groups, uint16_t* scales) {
  for (int row = 0; row < kPageSize; ++row) {
    const auto* from = reinterpret_cast<const uint16_t*>(static_cast<const std::byte*>(rows[row]) + offset);
    for (int group = 0; group < groups; ++group) scales[group * kPageSize + row] = from[group];
  }
}

}  // namespace

SparseCache::SparseCache(int group, int pages, SparseShape shape, KvType type)
    : LayerPages(group), SparseShape(shape), format{type, key_size, value_size, latent} {
  require(std::min({heads, key_size, tokens_per_entry, entries_per_page}) > 0 && value_size >= 0,
          "a cache cannot be empty");
  require(window == 0 || (window > 0 && tokens_per_entry == 1), "a window must be positive, and not compressed");
  require(!latent || value_size <= key_size, "a latent value must be part of its key");
  require(!format.is_integer() || value_size > 0, "a cache of keys alone must be float16");
  key_bytes_ = key_row_bytes(format);
  head_bytes_ = key_bytes_ + (latent ? 0 : value_row_bytes(format));
  allocate(pages, head_bytes_ * heads * entries_per_page);
}

void SparseCache::store(const Kernels& kernels, std::byte* entry, const float* key, const float* value) const {
  round_key(kernels, format, key, entry);
  if (!latent) round_value(kernels, format, value, entry + key_bytes_);
}

Segment SparseCache::gather(const Kernels& kernels, std::span<const std::byte* const> entries) const {
  thread_local Scratch scratch;
  // The float16 kernel reads a few vectors of each value in turn. At a stride of a power of two they would share a
  // cache set. The integer kernel reads a latent's keys as far as its padded value goes.
  const int pitch = (ceil_div(format.value_stride(), 32) | 1) * 32, count = entries.size();
  const size_t key_bytes = kPageSize * round_up(key_size, 16) * format.code_bytes();
  const size_t value_bytes = latent && format.is_integer() ? 0 : kPageSize * pitch * format.code_bytes();
  const size_t scale_bytes = kPageSize * (format.key_scales() + format.value_scales()) * sizeof(uint16_t);
  const size_t page_bytes = round_up(key_bytes + value_bytes + scale_bytes, kCacheLine);
  std::byte* keys = scratch.reserve<std::byte>(kSegmentPages * page_bytes);

  Segment segment{.format = format, .value_pitch = pitch, .scale = 1};
  for (int page = 0; page * kPageSize < count; ++page, keys += page_bytes) {
    const void* rows[kPageSize];
    for (int offset = 0; offset < kPageSize; ++offset) {
      const std::byte* upcoming = entries[std::min((page + 1) * kPageSize + offset, count - 1)];
      for (size_t line = 0; line < head_bytes_; line += kCacheLine) __builtin_prefetch(upcoming + line, 0, 2);
      rows[offset] = entries[std::min(page * kPageSize + offset, count - 1)];
    }
    const int units = format.is_integer() ? format.key_stride() / 2 : key_size;
    (format.type == KvType::kInt16 ? kernels.transpose_pairs : kernels.transpose_keys)(rows, units, keys);
    if (value_bytes) gather_values(kernels, rows, pitch, keys + key_bytes);
    uint16_t *const key_scales = reinterpret_cast<uint16_t*>(keys + key_bytes + value_bytes),
                    *const value_scales = key_scales + kPageSize * format.key_scales();
    gather_scales(rows, key_codes_bytes(format), format.key_scales(), key_scales);
    if (!latent) gather_scales(rows, key_bytes_ + value_codes_bytes(format), format.value_scales(), value_scales);
    segment.keys[page] = keys;
    segment.values[page] = keys + key_bytes;
    segment.key_scales[page] = key_scales;
    segment.value_scales[page] = value_scales;
  }
  return segment;
}

void SparseCache::gather_values(const Kernels& kernels, const void* const* keys, int pitch, std::byte* values) const {
  const void* rows[kPageSize];
  for (int row = 0; row < kPageSize; ++row)
    rows[row] = static_cast<const std::byte*>(keys[row]) + (latent ? 0 : key_bytes_);
  if (format.is_integer()) return kernels.interleave_values(rows, format, values);
  for (int row = 0; row < kPageSize; ++row) {
    std::memcpy(values + row * pitch * sizeof(Half), rows[row], value_size * sizeof(Half));
  }
}

void store_entries(Device& device, const SparseCache& cache, const Batch& batch, Rows keys, Rows values,
                   std::span<uint8_t> is_finite) {
  const bool has_values = !cache.latent && cache.value_size > 0;
  for_each_row(device, batch.tokens.size(), [&](int token) {
    const int position = batch.positions[token];
    if ((position + 1) % cache.tokens_per_entry) return;
    if (!all_finite(keys[token], keys.width) || (has_values && !all_finite(values[token], values.width))) {
      is_finite[token] = false;
    }
    for (int head = 0; head < cache.heads; ++head) {
      std::byte* entry = cache.locate(batch.chunk_at(token), position / cache.tokens_per_entry, head);
      cache.store(device.kernels, entry, keys[token] + head * cache.key_size,
                  has_values ? values[token] + head * cache.value_size : nullptr);
    }
  });
}

void compress(Device& device, const SparseCache& cache, const Batch& batch, int ratio,
              std::span<const float> position_bias, Rows out) {
  for_each_row(device, batch.tokens.size(), [&](int token) {
    const int end = batch.positions[token] + 1;
    if (end % ratio) return void(std::fill_n(out[token], out.width, 0.0f));
    thread_local std::vector<PooledToken> pooled;
    pooled.clear();
    for (int position = cache.first_visible(end - 1); position < end; ++position) {
      const int half = position < end - ratio ? 0 : cache.key_size - out.width;
      const Half* values = reinterpret_cast<const Half*>(cache.locate(batch.chunk_at(token), position, 0)) + half;
      pooled.push_back({values});
      if (position_bias.empty()) continue;
      pooled.back().gates = values + cache.key_size;
      pooled.back().bias = &position_bias[position % ratio * cache.key_size + half];
    }
    device.kernels.pool(pooled.data(), pooled.size(), out.width, out[token]);
  });
}

}  // namespace kt
