#pragma once

#include <span>

#include "ops/pages.h"
#include "ops/rows.h"

namespace kt {

struct SparseShape {
  int heads, key_size;
  int value_size;  // 0 keeps only keys, as an indexer does
  bool latent;     // a value is the start of its key, and is not stored again
  int window;      // as in KvCache
  int tokens_per_entry, entries_per_page;
};

// One layer's paged cache of entries that are read at scattered places. KvCache spreads a key over its whole page,
// so reading one costs as much as reading sixteen. Here each head of an entry is in one piece: its key, then its value.
//
// Each of the two is a row as kv_rounding.h writes it.
class SparseCache : public LayerPages, public SparseShape {
 public:
  SparseCache(int group, int pages, SparseShape shape, KvType type);

  const KvFormat format;

  int tokens_per_page() const { return tokens_per_entry * entries_per_page; }
  // The token at this position can see the entries from `first_visible` to `end_visible`.
  int first_visible(int position) const { return window_start(position, window); }
  int end_visible(int position) const { return (position + 1) / tokens_per_entry; }

  std::byte* locate(const Chunk& chunk, int entry, int head) const {
    return page(table(chunk)[entry / entries_per_page]) + (entry % entries_per_page * heads + head) * head_bytes_;
  }

  void store(const Kernels& kernels, std::byte* entry, const float* key, const float* value) const;

  // One head of up to kSegmentSize entries, in the layout that the attention kernel reads. It lies in this thread's
  // scratch, until its next call. The entries may be those of any cache with the same sizes and type.
  Segment gather(const Kernels& kernels, std::span<const std::byte* const> entries) const;

 private:
  void gather_values(const Kernels& kernels, const void* const* keys, int pitch, std::byte* values) const;

  size_t key_bytes_, head_bytes_;
};

// Stores the rows of the tokens that end an entry. Clears a token's entry in `is_finite` if it brings a NaN or an
// infinity.
void store_entries(Device& device, const SparseCache& cache, const Batch& batch, Rows keys, Rows values,
                   std::span<uint8_t> is_finite);

// For a token that ends a group of `ratio`, pools the group's entries in the cache into one row of `out`. Other tokens
// get zeros. An entry's key holds the token's values, and its value, if it has one, the token's gates.
//
// With gates, each channel is weighed by a softmax over the tokens' gates plus `position_bias`, which is [ratio][key
// size]. Without, the tokens are averaged. If a key is twice as wide as `out`, the pool also takes the group before,
// whose tokens bring their first halves while the group's own bring their second.
void compress(Device& device, const SparseCache& cache, const Batch& batch, int ratio,
              std::span<const float> position_bias, Rows out);

}  // namespace kt
