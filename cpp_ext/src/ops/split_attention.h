// Attention in segments, as in split-KV attention (flash-decoding). Dense and sparse attention differ only in their
// KvReader.
#pragma once

#include <functional>
#include <span>

#include "ops/schedule.h"

namespace kt {

// The most queries that are worth attending to a segment together, while it is in the CPU's cache.
constexpr int kMaxQueryBlock = 128;

struct KvLayout : KvFormat {
  int heads;
  bool tokens_share_keys;         // a number means the same to all of a chunk's tokens, and their ranges never go back
  int query_block;                // how many queries to take at a time
  int longest_chunk = INT32_MAX;  // the rows of longer chunks are left for another operation
  // A decode step has few segments, so its blocks are cut to give every thread work, but into no fewer queries than
  // this.
  int least_query_block = INT32_MAX;
};

// Gives a token's keys and values, which it numbers: by position, or by their places in the token's list of entries.
class KvReader : public KvLayout {
 public:
  struct Range {
    int begin, end;  // never empty
  };

  virtual Range range(int row, int head) const = 0;
  // The segment of numbers from `start` on. Only those in `within`, which counts from `start`, will be read.
  virtual Segment gather(int row, int head, int start, Range within) const = 0;

 protected:
  explicit KvReader(const KvLayout& layout) : KvLayout(layout) {}
  ~KvReader() = default;
};

// The merging of splits that is still to do, as a task for each query head of each row, by head and then by row. It is
// null if there is none. It reads the device's `intermediates`, and no longer needs the reader.
using PendingMerge = std::function<void(int task)>;

// `sinks` is empty, or has a score for each query head that takes part in its softmax and has no value.
PendingMerge start_split_attention(Device& device, const KvReader& reader, const Batch& batch, Rows queries,
                                   float scale, std::span<const float> sinks, Rows out);

// The same with its merging.
void split_attention(Device& device, const KvReader& reader, const Batch& batch, Rows queries, float scale,
                     std::span<const float> sinks, Rows out);

// Records `start`, which reads `inputs`, and its merging as a stage that whatever reads one head of `out` can follow.
void record_split_attention(Schedule& schedule, std::vector<Use> inputs, int heads, Rows out,
                            std::function<PendingMerge(Step&)> start);

}  // namespace kt
