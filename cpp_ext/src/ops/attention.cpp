#include "ops/attention.h"

#include <algorithm>

#include "ops/split_attention.h"

namespace kt {
namespace {

// Numbers the keys by position, so a segment is whole pages of the cache.
class PagedReader final : public KvReader {
 public:
  PagedReader(const Kernels& kernels, const KvCache& cache, const Batch& batch, int longest_chunk,
              std::optional<Rows> ends)
      : KvReader(KvLayout{cache, cache.heads, /*tokens_share_keys=*/true, kMaxQueryBlock, longest_chunk,
                          /*least_query_block=*/1}),
        kernels_(kernels),
        cache_(cache),
        batch_(batch),
        ends_(ends) {}

  Range range(int row, int) const override {
    const int position = batch_.positions[row], begin = window_start(position, cache_.window);
    if (!ends_) return {begin, position + 1};
    const Chunk& chunk = batch_.chunk_at(row);
    return {begin, std::clamp(int((*ends_)[row][0]), position + 1, chunk.start + chunk.count)};
  }

  Segment gather(int row, int head, int start, Range within) const override {
    const Chunk& chunk = batch_.chunk_at(row);
    const auto pages = cache_.table(chunk).first(batch_.positions[chunk.first_row + chunk.count - 1] / kPageSize + 1);
    return cache_.gather(kernels_, pages.subspan(start / kPageSize), within.begin / kPageSize,
                         ceil_div(within.end, kPageSize), head);
  }

 private:
  const Kernels& kernels_;
  const KvCache& cache_;
  const Batch& batch_;
  const std::optional<Rows> ends_;
};

}  // namespace

void record_attention(Schedule& schedule, std::shared_ptr<KvCache> cache, Rows queries, float scale,
                      std::vector<float> sinks, Rows out, int longest_chunk, std::optional<Rows> ends) {
  const int heads = queries.width / cache->key_size;
  std::vector<Use> inputs{reads(queries.data), reads(cache.get())};
  if (ends) inputs.push_back(reads(ends->data));
  record_split_attention(schedule, inputs, heads, out, [=](Step& step) {
    const PagedReader reader(step.device.kernels, *cache, *step.batch, longest_chunk, ends);
    return start_split_attention(step.device, reader, *step.batch, queries, scale, sinks, out);
  });
}

}  // namespace kt
