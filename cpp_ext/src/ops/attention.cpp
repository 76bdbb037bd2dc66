#include "ops/attention.h"

#include <cmath>
#include <span>

namespace kt {
namespace {

// Queries that visit a segment together, while it is in cache.
constexpr int kQueryBlock = 48;

// The most scratch that results awaiting their merge may take.
constexpr size_t kWaveBytes = size_t{32} << 20;

struct Softmax {
  float peak;
  float total;
};

// Some of the queries that share a cache head. They are numbered by token, then by head within the group.
struct QueryBlock {
  const Chunk* chunk;
  int head;
  int first;
  int count;
  int first_segment;
  int segments;  // how many, from that one on
};

class AttentionRun {
 public:
  AttentionRun(const Kernels& kernels, const KvCache& cache, Rows queries, float scale, std::span<const float> sinks,
               Rows out)
      : kernels_(kernels),
        cache_(cache),
        queries_(queries),
        out_(out),
        scale_(scale),
        sinks_(sinks),
        group_(queries.width / cache.key_size / cache.heads) {}

  std::vector<QueryBlock> divide(const Batch& batch) const {
    std::vector<QueryBlock> blocks;
    for (int head = 0; head < cache_.heads; ++head) {
      for (const Chunk& chunk : batch.chunks) {
        for (int first = 0; first < chunk.count * group_; first += kQueryBlock) {
          const int count = std::min(kQueryBlock, chunk.count * group_ - first);
          QueryBlock& block = blocks.emplace_back(QueryBlock{&chunk, head, first, count});
          block.first_segment = oldest(block, first) / kSegmentSize;
          block.segments = position(block, first + count - 1) / kSegmentSize + 1 - block.first_segment;
        }
      }
    }
    return blocks;
  }

  // A piece is one block's result for one segment. Per query, it holds the sums and then their Softmax.
  size_t query_floats() const { return cache_.value_stride + kCacheLine / sizeof(float); }

  // `step` counts from the block's first segment.
  void compute_piece(const QueryBlock& block, int step, float* piece) const {
    const int segment = block.first_segment + step, start = segment * kSegmentSize;
    PartialAttention partials[kQueryBlock];
    int count = 0;
    for (int query = block.first; query < block.first + block.count; ++query) {
      const int begin = std::max(0, oldest(block, query) - start);
      const int end = std::min(kSegmentSize, position(block, query) + 1 - start);
      if (begin >= end) continue;
      partials[count++] = {.query = locate(queries_, block, query, cache_.key_size),
                           .begin = begin,
                           .end = end,
                           .sums = piece + (query - block.first) * query_floats()};
    }
    kernels_.attend(gather_pages(block, segment, partials[0].begin, partials[count - 1].end), partials, count);
    for (const PartialAttention& partial : std::span(partials, count)) {
      partial.sums[cache_.value_stride] = partial.peak;
      partial.sums[cache_.value_stride + 1] = partial.total;
    }
  }

  // Folds a piece into the output of the block's index-th query. Its steps must come in order.
  void merge_piece(const QueryBlock& block, int step, int index, const float* piece, Softmax& running) const {
    const int query = block.first + index, segment = block.first_segment + step;
    const int first_segment = oldest(block, query) / kSegmentSize, last_segment = position(block, query) / kSegmentSize;
    if (segment < first_segment || segment > last_segment) return;
    float* out = locate(out_, block, query, cache_.value_size);
    merge(piece + index * query_floats(), segment == first_segment, running, out);
    if (segment < last_segment) return;
    // A sink far above the peak makes the total infinite, and the output zero as it should be.
    if (!sinks_.empty()) running.total += std::exp(sinks_[query_head(block, query)] - running.peak);
    kernels_.blend(out, 1.0f / running.total, out, 0.0f, cache_.value_size, out);
  }

 private:
  int position(const QueryBlock& block, int query) const { return block.chunk->start + query / group_; }
  int oldest(const QueryBlock& block, int query) const { return window_start(position(block, query), cache_.window); }
  int query_head(const QueryBlock& block, int query) const { return block.head * group_ + query % group_; }

  float* locate(Rows rows, const QueryBlock& block, int query, int head_size) const {
    return rows[block.chunk->first_row + query / group_] + query_head(block, query) * head_size;
  }

  Segment gather_pages(const QueryBlock& block, int index, int begin, int end) const {
    const auto pages = cache_.table(*block.chunk).subspan(index * kSegmentPages, ceil_div(end, kPageSize));
    Segment segment = cache_.gather(kernels_, pages, begin / kPageSize, block.head);
    segment.scale = scale_;
    return segment;
  }

  void merge(const float* sums, bool is_first, Softmax& running, float* out) const {
    const Softmax next{sums[cache_.value_stride], sums[cache_.value_stride + 1]};
    if (is_first) {
      running = next;
      std::copy_n(sums, cache_.value_size, out);
      return;
    }
    const float shrink = std::exp(-std::abs(running.peak - next.peak));
    const float old_scale = running.peak < next.peak ? shrink : 1, new_scale = running.peak < next.peak ? 1 : shrink;
    running = {std::max(running.peak, next.peak), running.total * old_scale + next.total * new_scale};
    kernels_.blend(out, old_scale, sums, new_scale, cache_.value_size, out);
  }

  const Kernels& kernels_;
  const KvCache& cache_;
  const Rows queries_, out_;
  const float scale_;
  const std::span<const float> sinks_;
  const int group_;
};

// Each block is one task, which merges its pieces as it computes them.
void attend_by_block(Device& device, const AttentionRun& run, std::span<const QueryBlock> blocks) {
  device.pool.for_each(blocks.size(), [&](int task) {
    thread_local Scratch scratch;
    const QueryBlock& block = blocks[task];
    float* piece = scratch.reserve<float>(kQueryBlock * run.query_floats());
    Softmax running[kQueryBlock];
    for (int step = 0; step < block.segments; ++step) {
      run.compute_piece(block, step, piece);
      for (int index = 0; index < block.count; ++index) run.merge_piece(block, step, index, piece, running[index]);
    }
  });
}

// Each piece is one task, and then each query's merge is. Waves of segments keep the scratch bounded.
void attend_by_piece(Device& device, const AttentionRun& run, std::span<const QueryBlock> blocks) {
  const int count = blocks.size(), queries = std::ranges::max(blocks, {}, &QueryBlock::count).count;
  const int segments = std::ranges::max(blocks, {}, &QueryBlock::segments).segments;
  const size_t piece_floats = queries * run.query_floats();
  const int wave = std::clamp<size_t>(kWaveBytes / (count * piece_floats * sizeof(float)), 1, segments);
  float* pieces = device.intermediates.reserve<float>(count * wave * piece_floats);
  std::vector<Softmax> running(count * queries);

  for (int first = 0; first < segments; first += wave) {
    device.pool.for_each(count * wave, [&](int task) {
      const QueryBlock& block = blocks[task / wave];
      if (first + task % wave < block.segments)
        run.compute_piece(block, first + task % wave, pieces + task * piece_floats);
    });
    device.pool.for_each(count * queries, [&](int task) {
      const int block = task / queries, index = task % queries;
      for (int step = 0; step < wave && index < blocks[block].count; ++step) {
        run.merge_piece(blocks[block], first + step, index, pieces + (block * wave + step) * piece_floats,
                        running[task]);
      }
    });
  }
}

}  // namespace

void attention(Device& device, const KvCache& cache, const Batch& batch, Rows queries, float scale,
               std::span<const float> sinks, Rows out) {
  const AttentionRun run(device.kernels, cache, queries, scale, sinks, out);
  std::vector<QueryBlock> blocks = run.divide(batch);
  // A block with more than a fair task's work would leave threads idle, so it is split. The bits are the same.
  int64_t pieces = 0;
  for (const QueryBlock& block : blocks) pieces += block.segments;
  const int64_t fair = device.pool.size() == 1 ? pieces : ceil_div<int64_t>(pieces, 4 * device.pool.size());
  const auto long_blocks =
      std::partition(blocks.begin(), blocks.end(), [&](const QueryBlock& block) { return block.segments <= fair; });
  attend_by_block(device, run, {blocks.begin(), long_blocks});
  if (long_blocks != blocks.end()) attend_by_piece(device, run, {long_blocks, blocks.end()});
}

}  // namespace kt
