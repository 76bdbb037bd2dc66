#include "ops/sparse_attention.h"

#include "ops/checks.h"
#include "ops/split_attention.h"

namespace kt {
namespace {

// Each block of queries gathers its entries afresh. For fewer queries than this, that would cost more than attending.
constexpr int kLeastQueryBlock = 16;

// The entries of one source that one token's KV head reads.
struct EntryList {
  const int32_t* selected;  // null for the consecutive entries from `first` on
  int first, count;

  int operator[](int index) const { return selected ? selected[index] : first + index; }
};

// Numbers a token's entries through each source's list in turn, and copies a segment of them together.
class ListReader final : public KvReader {
 public:
  ListReader(const Kernels& kernels, std::span<const Source> sources, const Batch& batch)
      : KvReader(layout_of(*sources[0].cache)), kernels_(kernels), sources_(sources), batch_(batch) {}

  Range range(int row, int head) const override {
    int count = 0;
    for (const Source& source : sources_) count += list(source, row, head).count;
    require(count > 0, "a token attends to no entry");
    return {0, count};
  }

  Segment gather(int row, int head, int start, Range within) const override {
    const std::byte* entries[kSegmentSize];
    int count = 0, skipped = start;
    for (const Source& source : sources_) {
      const SparseCache& cache = *source.cache;
      const EntryList wanted = list(source, row, head);
      const int first = cache.first_visible(batch_.positions[row]), end = cache.end_visible(batch_.positions[row]);
      for (int index = skipped; index < wanted.count && count < within.end; ++index) {
        require(wanted[index] >= first && wanted[index] < end, "a selection names an entry that its token cannot see");
        entries[count++] = cache.locate(batch_.chunk_at(row), wanted[index], head);
      }
      skipped = std::max(skipped - wanted.count, 0);
    }
    return sources_[0].cache->gather(kernels_, {entries, size_t(count)});
  }

 private:
  static KvLayout layout_of(const SparseCache& cache) {
    KvLayout layout{cache.format, cache.heads, /*tokens_share_keys=*/false, kMaxQueryBlock};
    layout.least_query_block = kLeastQueryBlock;
    return layout;
  }

  EntryList list(const Source& source, int row, int head) const {
    if (!source.selection) {
      const int first = source.cache->first_visible(batch_.positions[row]);
      return {nullptr, first, source.cache->end_visible(batch_.positions[row]) - first};
    }
    const int size = source.selection->width / source.lists;
    const int32_t* selected = (*source.selection)[row] + head % source.lists * size;
    const auto is_entry = [](int32_t entry) { return entry >= 0; };
    return {selected, 0, int(std::partition_point(selected, selected + size, is_entry) - selected)};
  }

  const Kernels& kernels_;
  const std::span<const Source> sources_;
  const Batch& batch_;
};

}  // namespace

void sparse_attention(Device& device, std::span<const Source> sources, const Batch& batch, Rows queries, float scale,
                      std::span<const float> sinks, Rows out) {
  split_attention(device, ListReader(device.kernels, sources, batch), batch, queries, scale, sinks, out);
}

}  // namespace kt
