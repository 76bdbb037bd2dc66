#include "ops/attention.h"

#include <cmath>
#include <span>

namespace kt {
namespace {

// The most queries that attend to a segment together, while it is in the CPU's cache.
constexpr int kQueryBlock = 48;

// The most scratch that split results may take while they wait to be merged.
constexpr size_t kWaveBytes = size_t{32} << 20;

struct SoftmaxStats {
  float max_score;
  float sum_exp;
};

// Some of a chunk's queries that share a KV head, as all of a GQA group do. They are numbered by token, then by head
// within the group.
struct QueryBlock {
  const Chunk* chunk;
  int head;
  int first;
  int count;
  int first_segment;
  int segments;  // how many, from that one on
};

// The arguments of one call of `attention`, and the work that its tasks do. It owns no memory.
class AttentionOp {
 public:
  AttentionOp(const Kernels& kernels, const KvCache& cache, Rows queries, float scale, std::span<const float> sinks,
              Rows out)
      : kernels_(kernels),
        cache_(cache),
        queries_(queries),
        out_(out),
        scale_(scale),
        sinks_(sinks),
        gqa_group_size_(queries.width / cache.key_size / cache.heads) {}

  std::vector<QueryBlock> make_blocks(const Batch& batch) const {
    std::vector<QueryBlock> blocks;
    for (int head = 0; head < cache_.heads; ++head) {
      for (const Chunk& chunk : batch.chunks) {
        for (int first = 0; first < chunk.count * gqa_group_size_; first += kQueryBlock) {
          const int count = std::min(kQueryBlock, chunk.count * gqa_group_size_ - first);
          QueryBlock& block = blocks.emplace_back(QueryBlock{&chunk, head, first, count});
          block.first_segment = oldest_position(block, first) / kSegmentSize;
          block.segments = position(block, first + count - 1) / kSegmentSize + 1 - block.first_segment;
        }
      }
    }
    return blocks;
  }

  // A split is one block's result for one segment, as in split-KV attention (flash-decoding). For each query it has
  // this many floats: the weighted sum of values, and then its SoftmaxStats.
  size_t query_floats() const { return cache_.value_stride + kCacheLine / sizeof(float); }

  // `step` counts from the block's first segment.
  void compute_split(const QueryBlock& block, int step, float* split) const {
    const int segment = block.first_segment + step, start = segment * kSegmentSize;
    PartialAttention partials[kQueryBlock];
    int count = 0;
    for (int query = block.first; query < block.first + block.count; ++query) {
      const int begin = std::max(0, oldest_position(block, query) - start);
      const int end = std::min(kSegmentSize, position(block, query) + 1 - start);
      if (begin >= end) continue;
      partials[count++] = {.query = locate(queries_, block, query, cache_.key_size),
                           .begin = begin,
                           .end = end,
                           .sums = split + (query - block.first) * query_floats()};
    }
    kernels_.attend(gather_pages(block, segment, partials[0].begin, partials[count - 1].end), partials, count);
    for (const PartialAttention& partial : std::span(partials, count)) {
      partial.sums[cache_.value_stride] = partial.max_score;
      partial.sums[cache_.value_stride + 1] = partial.sum_exp;
    }
  }

  // Merges a split into the output of the block's index-th query. The segments must come in order.
  void merge_split(const QueryBlock& block, int step, int index, const float* split, SoftmaxStats& running) const {
    const int query = block.first + index, segment = block.first_segment + step;
    const int first_segment = oldest_position(block, query) / kSegmentSize,
              last_segment = position(block, query) / kSegmentSize;
    if (segment < first_segment || segment > last_segment) return;
    float* out = locate(out_, block, query, cache_.value_size);
    merge(split + index * query_floats(), segment == first_segment, running, out);
    if (segment < last_segment) return;
    // A sink far above the largest score makes the sum infinite, and the output zero as it should be.
    if (!sinks_.empty()) running.sum_exp += std::exp(sinks_[query_head(block, query)] - running.max_score);
    kernels_.axpby(out, 1.0f / running.sum_exp, out, 0.0f, cache_.value_size, out);
  }

 private:
  int position(const QueryBlock& block, int query) const { return block.chunk->start + query / gqa_group_size_; }
  int oldest_position(const QueryBlock& block, int query) const {
    return window_start(position(block, query), cache_.window);
  }
  int query_head(const QueryBlock& block, int query) const {
    return block.head * gqa_group_size_ + query % gqa_group_size_;
  }

  float* locate(Rows rows, const QueryBlock& block, int query, int head_size) const {
    return rows[block.chunk->first_row + query / gqa_group_size_] + query_head(block, query) * head_size;
  }

  Segment gather_pages(const QueryBlock& block, int index, int begin, int end) const {
    const auto pages = cache_.table(*block.chunk).subspan(index * kSegmentPages, ceil_div(end, kPageSize));
    Segment segment = cache_.gather(kernels_, pages, begin / kPageSize, block.head);
    segment.scale = scale_;
    return segment;
  }

  void merge(const float* sums, bool is_first, SoftmaxStats& running, float* out) const {
    const SoftmaxStats next{sums[cache_.value_stride], sums[cache_.value_stride + 1]};
    if (is_first) {
      running = next;
      std::copy_n(sums, cache_.value_size, out);
      return;
    }
    const float shrink = std::exp(-std::abs(running.max_score - next.max_score));
    const float old_scale = running.max_score < next.max_score ? shrink : 1,
                new_scale = running.max_score < next.max_score ? 1 : shrink;
    running = {std::max(running.max_score, next.max_score), running.sum_exp * old_scale + next.sum_exp * new_scale};
    kernels_.axpby(out, old_scale, sums, new_scale, cache_.value_size, out);
  }

  const Kernels& kernels_;
  const KvCache& cache_;
  const Rows queries_, out_;
  const float scale_;
  const std::span<const float> sinks_;
  const int gqa_group_size_;
};

// Each block is one task, which merges its splits as it computes them.
void attend_by_block(Device& device, const AttentionOp& op, std::span<const QueryBlock> blocks) {
  device.pool.for_each(blocks.size(), [&](int task) {
    thread_local Scratch scratch;
    const QueryBlock& block = blocks[task];
    float* split = scratch.reserve<float>(kQueryBlock * op.query_floats());
    SoftmaxStats running[kQueryBlock];
    for (int step = 0; step < block.segments; ++step) {
      op.compute_split(block, step, split);
      for (int index = 0; index < block.count; ++index) op.merge_split(block, step, index, split, running[index]);
    }
  });
}

// Each split is one task, and then each query's merge is. To bound the scratch, this takes as many segments at a time,
// a wave, as fit kWaveBytes.
void attend_by_split(Device& device, const AttentionOp& op, std::span<const QueryBlock> blocks) {
  const int count = blocks.size(), queries = std::ranges::max(blocks, {}, &QueryBlock::count).count;
  const int segments = std::ranges::max(blocks, {}, &QueryBlock::segments).segments;
  const size_t split_floats = queries * op.query_floats();
  const int wave = std::clamp<size_t>(kWaveBytes / (count * split_floats * sizeof(float)), 1, segments);
  float* splits = device.intermediates.reserve<float>(count * wave * split_floats);
  std::vector<SoftmaxStats> running(count * queries);

  for (int first = 0; first < segments; first += wave) {
    device.pool.for_each(count * wave, [&](int task) {
      const QueryBlock& block = blocks[task / wave];
      if (first + task % wave < block.segments)
        op.compute_split(block, first + task % wave, splits + task * split_floats);
    });
    device.pool.for_each(count * queries, [&](int task) {
      const int block = task / queries, index = task % queries;
      for (int step = 0; step < wave && index < blocks[block].count; ++step) {
        op.merge_split(blocks[block], first + step, index, splits + (block * wave + step) * split_floats,
                       running[task]);
      }
    });
  }
}

}  // namespace

void attention(Device& device, const KvCache& cache, const Batch& batch, Rows queries, float scale,
               std::span<const float> sinks, Rows out) {
  const AttentionOp op(device.kernels, cache, queries, scale, sinks, out);
  std::vector<QueryBlock> blocks = op.make_blocks(batch);
  // A block with much more work than the others would leave threads idle, so its segments become separate tasks. Both
  // ways merge the same splits in the same order, and so give the same bits.
  int64_t splits = 0;
  for (const QueryBlock& block : blocks) splits += block.segments;
  const int64_t fair = device.pool.size() == 1 ? splits : ceil_div<int64_t>(splits, 4 * device.pool.size());
  const auto long_blocks =
      std::partition(blocks.begin(), blocks.end(), [&](const QueryBlock& block) { return block.segments <= fair; });
  attend_by_block(device, op, {blocks.begin(), long_blocks});
  if (long_blocks != blocks.end()) attend_by_split(device, op, {long_blocks, blocks.end()});
}

}  // namespace kt
