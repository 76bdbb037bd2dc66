#include "ops/split_attention.h"

#include <cmath>

#include "ops/kv_rounding.h"

namespace kt {
namespace {

// The most scratch that split results may take while they wait to be merged.
constexpr size_t kWaveBytes = size_t{32} << 20;

struct SoftmaxStats {
  float max_score;
  float sum_exp;
};

// Some queries that share their keys: a GQA group's, for one token or for several of a chunk. They are numbered by row,
// then by head within the group.
struct QueryBlock {
  int head;
  int first;
  int count;
  int first_segment;
  int segments;  // how many, from that one on
};

struct Query {
  KvReader::Range range;
  const void* row;  // as the kernel reads it
  float* out;
  int head;
};

// The arguments of one call of `split_attention`, and the work that its tasks do.
class AttentionOp {
 public:
  AttentionOp(const Kernels& kernels, const KvReader& reader, const Batch& batch, Rows queries, float scale,
              std::span<const float> sinks, Rows out)
      : kernels_(kernels),
        reader_(reader),
        queries_(queries),
        out_(out),
        scale_(scale),
        sinks_(sinks),
        gqa_group_size_(queries.width / reader.key_size / reader.heads),
        value_stride_(reader.value_stride()) {
    for (size_t row = 0; row < batch.tokens.size(); ++row) {
      for (int head = 0; head < reader.heads; ++head) ranges_.push_back(reader.range(row, head));
    }
  }

  std::vector<QueryBlock> make_blocks(const Batch& batch) const {
    std::vector<QueryBlock> blocks;
    for (int head = 0; head < reader_.heads; ++head) {
      for (const Chunk& chunk : batch.chunks) {
        if (chunk.count > reader_.longest_chunk) continue;
        const int rows = reader_.tokens_share_keys ? chunk.count : 1;
        for (int row = chunk.first_row; row < chunk.first_row + chunk.count; row += rows) {
          add_blocks(head, row * gqa_group_size_, (row + rows) * gqa_group_size_, blocks);
        }
      }
    }
    return blocks;
  }

  // A split is one block's result for one segment. For each query it has this many floats: the weighted sum of values,
  // and then its SoftmaxStats.
  size_t query_floats() const { return value_stride_ + kCacheLine / sizeof(float); }

  Query query(const QueryBlock& block, int index) const {
    const int row = (block.first + index) / gqa_group_size_;
    const int head = block.head * gqa_group_size_ + (block.first + index) % gqa_group_size_;
    return {ranges_[row * reader_.heads + block.head], queries_[row] + head * reader_.key_size,
            out_[row] + head * reader_.value_size, head};
  }

  // The block's queries, rounded if the cache is of integers. They lie in this thread's scratch, until its next call.
  std::span<const Query> prepare(const QueryBlock& block) const {
    thread_local std::vector<Query> queries;
    thread_local Scratch scratch;
    // The kernel reads one pair of each query in turn, so an odd number of cache lines keeps them in different sets.
    const int stride = (ceil_div(query_row_units(reader_), 32) | 1) * 32;
    int16_t* rounded = scratch.reserve<int16_t>(block.count * stride);
    queries.resize(block.count);
    for (int index = 0; index < block.count; ++index, rounded += stride) {
      queries[index] = query(block, index);
      if (!reader_.is_integer()) continue;
      round_query(kernels_, reader_, static_cast<const float*>(queries[index].row), rounded);
      queries[index].row = rounded;
    }
    return queries;
  }

  // `step` counts from the block's first segment.
  void compute_split(const QueryBlock& block, std::span<const Query> queries, int step, float* split) const {
    const int start = (block.first_segment + step) * kSegmentSize;
    thread_local std::vector<PartialAttention> partials;
    partials.clear();
    for (const Query& query : queries) {
      const int begin = std::max(0, query.range.begin - start), end = std::min(kSegmentSize, query.range.end - start);
      if (begin < end) partials.push_back({.query = query.row, .begin = begin, .end = end, .sums = split});
      split += query_floats();
    }
    Segment segment =
        reader_.gather(block.first / gqa_group_size_, block.head, start, {partials.front().begin, partials.back().end});
    segment.scale = scale_;
    kernels_.attend(segment, partials.data(), partials.size());
    for (const PartialAttention& partial : partials) {
      partial.sums[value_stride_] = partial.max_score;
      partial.sums[value_stride_ + 1] = partial.sum_exp;
    }
  }

  // Merges a query's part of a split into its output. The segments must come in order.
  void merge_split(const Query& query, int segment, const float* sums, SoftmaxStats& running) const {
    const int first_segment = query.range.begin / kSegmentSize, last_segment = (query.range.end - 1) / kSegmentSize;
    if (segment < first_segment || segment > last_segment) return;
    float* out = query.out;
    merge(sums, segment == first_segment, running, out);
    if (segment < last_segment) return;
    // A sink far above the largest score makes the sum infinite, and the output zero as it should be.
    if (!sinks_.empty()) running.sum_exp += std::exp(sinks_[query.head] - running.max_score);
    kernels_.axpby(out, 1.0f / running.sum_exp, out, 0.0f, reader_.value_size, out);
  }

 private:
  void add_blocks(int head, int first, int end, std::vector<QueryBlock>& blocks) const {
    for (; first < end; first += reader_.query_block) {
      QueryBlock& block = blocks.emplace_back(QueryBlock{head, first, std::min(reader_.query_block, end - first)});
      block.first_segment = query(block, 0).range.begin / kSegmentSize;
      block.segments = ceil_div(query(block, block.count - 1).range.end, kSegmentSize) - block.first_segment;
    }
  }

  void merge(const float* sums, bool is_first, SoftmaxStats& running, float* out) const {
    const SoftmaxStats next{sums[value_stride_], sums[value_stride_ + 1]};
    if (is_first) {
      running = next;
      std::copy_n(sums, reader_.value_size, out);
      return;
    }
    const float shrink = std::exp(-std::abs(running.max_score - next.max_score));
    const float old_scale = running.max_score < next.max_score ? shrink : 1,
                new_scale = running.max_score < next.max_score ? 1 : shrink;
    running = {std::max(running.max_score, next.max_score), running.sum_exp * old_scale + next.sum_exp * new_scale};
    kernels_.axpby(out, old_scale, sums, new_scale, reader_.value_size, out);
  }

  const Kernels& kernels_;
  const KvReader& reader_;
  const Rows queries_, out_;
  const float scale_;
  const std::span<const float> sinks_;
  const int gqa_group_size_, value_stride_;
  std::vector<KvReader::Range> ranges_;  // by row, then by KV head
};

// Each block is one task, which merges its splits as it computes them.
void attend_by_block(Device& device, const AttentionOp& op, std::span<const QueryBlock> blocks) {
  device.pool.for_each(blocks.size(), [&](int task) {
    thread_local Scratch scratch;
    const QueryBlock& block = blocks[task];
    float* split = scratch.reserve<float>(block.count * op.query_floats());
    const std::span<const Query> queries = op.prepare(block);
    std::vector<SoftmaxStats> running(block.count);
    for (int step = 0; step < block.segments; ++step) {
      op.compute_split(block, queries, step, split);
      for (int index = 0; index < block.count; ++index) {
        op.merge_split(queries[index], block.first_segment + step, split + index * op.query_floats(), running[index]);
      }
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
        op.compute_split(block, op.prepare(block), first + task % wave, splits + task * split_floats);
    });
    device.pool.for_each(count * queries, [&](int task) {
      const int block = task / queries, index = task % queries;
      if (index >= blocks[block].count) return;
      const Query query = op.query(blocks[block], index);
      for (int step = 0; step < wave; ++step) {
        const float* sums = splits + (block * wave + step) * split_floats + index * op.query_floats();
        op.merge_split(query, blocks[block].first_segment + first + step, sums, running[task]);
      }
    });
  }
}

}  // namespace

void split_attention(Device& device, const KvReader& reader, const Batch& batch, Rows queries, float scale,
                     std::span<const float> sinks, Rows out) {
  const AttentionOp op(device.kernels, reader, batch, queries, scale, sinks, out);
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
