#pragma once

#include <span>

#include "ops/pages.h"
#include "ops/rows.h"

namespace kt {

// One layer's paged KV cache. A page holds, for each KV head, the scales of its keys and of its values, then the keys,
// and then the values, each laid out as a Segment has them.
class KvCache : public LayerPages, public KvFormat {
 public:
  KvCache(int group, int pages, int heads, KvFormat format, int window);

  const int heads;
  const int window;  // a token attends to this many positions, its own included; 0 is all of them

  // Writes one head of one token at `offset` in a page. An MLA cache ignores `value`.
  void store(const Kernels& kernels, int page_id, int offset, int head, const float* key, const float* value) const;

  void read_key(int page_id, int offset, int head, float* key) const;

  // One head's part of the pages from `first` to `end` of a segment. `page_ids` starts at that segment, and may go on
  // past it. The values of a float16 latent cache lie in this thread's scratch, until its next call.
  Segment gather(const Kernels& kernels, std::span<const int32_t> page_ids, int first, int end, int head) const;

 private:
  template <class T>
  T* field(int page_id, int head, size_t offset) const {
    return reinterpret_cast<T*>(page(page_id) + head * head_bytes_ + offset);
  }

  template <class Code>
  void store_codes(const Kernels& kernels, int page_id, int offset, int head, const float* key,
                   const float* value) const;

  size_t value_scales_offset_, keys_offset_, values_offset_, head_bytes_;
};

// Clears a token's entry in `is_finite` if it brings a NaN or an infinity.
void store_keys_and_values(Device& device, const KvCache& cache, const Batch& batch, Rows keys, Rows values,
                           std::span<uint8_t> is_finite);

}  // namespace kt
