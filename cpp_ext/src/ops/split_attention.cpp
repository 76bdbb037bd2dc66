#include "ops/split_attention.h"

#include <atomic>
#include <bit>
#include <cmath>
#include <tuple>

#include "ops/kv_rounding.h"

namespace kt {
namespace {

// The most scratch that split results may take while they wait to be merged.
constexpr size_t kWaveBytes = size_t{32} << 20;

// The attention kernel is fastest on a multiple of this many queries.
constexpr int kQueryTile = 8;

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

// The arguments of one call of `split_attention`, and the work that its tasks do. Only `compute_split` uses the reader.
class AttentionOp {
 public:
  AttentionOp(const Kernels& kernels, const KvReader& reader, const Batch& batch, Rows queries, float scale,
              std::span<const float> sinks, Rows out)
      : kernels_(kernels),
        reader_(reader),
        layout_(reader),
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

  std::vector<QueryBlock> make_blocks(const Batch& batch, int size) const {
    std::vector<QueryBlock> blocks;
    for (int head = 0; head < layout_.heads; ++head) {
      for (const Chunk& chunk : batch.chunks) {
        if (chunk.count > layout_.longest_chunk) continue;
        const int rows = layout_.tokens_share_keys ? chunk.count : 1;
        for (int row = chunk.first_row; row < chunk.first_row + chunk.count; row += rows) {
          add_blocks(head, row * gqa_group_size_, (row + rows) * gqa_group_size_, size, blocks);
        }
      }
    }
    return blocks;
  }

  // A split is one block's result for one segment. For each query it has this many floats: the weighted sum of values,
  // and then its SoftmaxStats.
  size_t query_floats() const { return value_stride_ + kCacheLine / sizeof(float); }

  int count_queries() const { return ranges_.size() * gqa_group_size_; }
  // A query's number among all the step's, by head and then by row.
  int number(const QueryBlock& block, int index) const {
    const int rows = ranges_.size() / layout_.heads;
    return query(block, index).head * rows + (block.first + index) / gqa_group_size_;
  }

  Query query(const QueryBlock& block, int index) const {
    const int row = (block.first + index) / gqa_group_size_;
    const int head = block.head * gqa_group_size_ + (block.first + index) % gqa_group_size_;
    return {ranges_[row * layout_.heads + block.head], queries_[row] + head * layout_.key_size,
            out_[row] + head * layout_.value_size, head};
  }

  // The block's queries, rounded if the cache is of integers. They lie in this thread's scratch, until it is called
  // for another block, so a thread that takes several of a block's splits rounds them once.
  std::span<const Query> prepare(const QueryBlock& block) const {
    thread_local std::vector<Query> queries;
    thread_local Scratch scratch;
    thread_local std::tuple<uint64_t, int, int> prepared;
    const std::tuple wanted{serial_, block.head, block.first};
    if (prepared == wanted) return queries;
    prepared = {};  // in case an allocation below throws
    // The kernel reads one pair of each query in turn, so an odd number of cache lines keeps them in different sets.
    const int stride = (ceil_div(query_row_units(layout_), 32) | 1) * 32;
    int16_t* rounded = scratch.reserve<int16_t>(block.count * stride);
    queries.resize(block.count);
    for (int index = 0; index < block.count; ++index, rounded += stride) {
      queries[index] = query(block, index);
      if (!layout_.is_integer()) continue;
      round_query(kernels_, layout_, static_cast<const float*>(queries[index].row), rounded);
      queries[index].row = rounded;
    }
    prepared = wanted;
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
    kernels_.axpby(out, 1.0f / running.sum_exp, out, 0.0f, layout_.value_size, out);
  }

 private:
  void add_blocks(int head, int first, int end, int size, std::vector<QueryBlock>& blocks) const {
    for (; first < end; first += size) {
      QueryBlock& block = blocks.emplace_back(QueryBlock{head, first, std::min(size, end - first)});
      block.first_segment = query(block, 0).range.begin / kSegmentSize;
      block.segments = ceil_div(query(block, block.count - 1).range.end, kSegmentSize) - block.first_segment;
    }
  }

  void merge(const float* sums, bool is_first, SoftmaxStats& running, float* out) const {
    const SoftmaxStats next{sums[value_stride_], sums[value_stride_ + 1]};
    if (is_first) {
      running = next;
      std::copy_n(sums, layout_.value_size, out);
      return;
    }
    const float shrink = std::exp(-std::abs(running.max_score - next.max_score));
    const float old_scale = running.max_score < next.max_score ? shrink : 1,
                new_scale = running.max_score < next.max_score ? 1 : shrink;
    running = {std::max(running.max_score, next.max_score), running.sum_exp * old_scale + next.sum_exp * new_scale};
    kernels_.axpby(out, old_scale, sums, new_scale, layout_.value_size, out);
  }

  static inline std::atomic<uint64_t> last_serial_{0};
  const uint64_t serial_ = ++last_serial_;
  const Kernels& kernels_;
  const KvReader& reader_;
  const KvLayout layout_;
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

// Attention in which each split is one task, and then each query's merge is. To bound the scratch, it takes as many
// segments at a time, a wave, as fit kWaveBytes. The constructor does all but the last wave's merging.
class SplitWaves {
 public:
  SplitWaves(Device& device, AttentionOp op, std::vector<QueryBlock> blocks)
      : op_(std::move(op)),
        blocks_(std::move(blocks)),
        split_floats_(std::ranges::max(blocks_, {}, &QueryBlock::count).count * op_.query_floats()),
        queries_(op_.count_queries()) {
    const int count = blocks_.size(), segments = std::ranges::max(blocks_, {}, &QueryBlock::segments).segments;
    wave_ = std::clamp<size_t>(kWaveBytes / (count * split_floats_ * sizeof(float)), 1, segments);
    splits_ = device.intermediates.reserve<float>(count * wave_ * split_floats_);
    for (int block = 0; block < count; ++block) {
      for (int index = 0; index < blocks_[block].count; ++index)
        queries_[op_.number(blocks_[block], index)] = {block, index};
    }
    for (;; first_step_ += wave_) {
      device.pool.for_each(count * wave_, [&](int task) { compute(task); });
      if (first_step_ + wave_ >= segments) break;
      device.pool.for_each(queries_.size(), [&](int task) { merge(task); });
    }
  }

  void merge(int number) {
    auto& [block, index, running] = queries_[number];
    if (block < 0) return;
    const Query query = op_.query(blocks_[block], index);
    for (int step = 0; step < wave_; ++step) {
      const float* sums = splits_ + (block * wave_ + step) * split_floats_ + index * op_.query_floats();
      // The splits lie far apart, and other threads wrote them.
      for (size_t at = 0; step + 1 < wave_ && at < op_.query_floats(); at += kCacheLine / sizeof(float)) {
        __builtin_prefetch(sums + split_floats_ + at);
      }
      op_.merge_split(query, blocks_[block].first_segment + first_step_ + step, sums, running);
    }
  }

 private:
  struct MergingQuery {
    int block = -1;  // which says that it is in none of these
    int index;
    SoftmaxStats running;
  };

  void compute(int task) const {
    const QueryBlock& block = blocks_[task / wave_];
    const int step = first_step_ + task % wave_;
    if (step < block.segments) op_.compute_split(block, op_.prepare(block), step, splits_ + task * split_floats_);
  }

  const AttentionOp op_;
  const std::vector<QueryBlock> blocks_;
  const size_t split_floats_;
  std::vector<MergingQuery> queries_;
  int wave_, first_step_ = 0;
  float* splits_;
};

int64_t count_splits(std::span<const QueryBlock> blocks) {
  int64_t splits = 0;
  for (const QueryBlock& block : blocks) splits += block.segments;
  return splits;
}

// Aims at two tasks for each thread. A tile is cut only to give each thread one, since that wastes some of the kernel.
std::vector<QueryBlock> cut_blocks(const AttentionOp& op, const KvLayout& layout, const Batch& batch, int threads) {
  std::vector<QueryBlock> blocks = op.make_blocks(batch, layout.query_block);
  const int64_t splits = count_splits(blocks);
  if (blocks.empty() || splits >= 2 * threads - 1) return blocks;
  const int widest = std::ranges::max(blocks, {}, &QueryBlock::count).count;
  const int for_two = round_up(ceil_div(widest, ceil_div<int>(2 * threads - 1, splits)), kQueryTile);
  const int for_one = std::bit_ceil<unsigned>(ceil_div(widest, std::max<int>(threads / splits, 1)));
  const int size = std::max(std::min(for_two, for_one), layout.least_query_block);
  return size < widest ? op.make_blocks(batch, size) : blocks;
}

}  // namespace

PendingMerge start_split_attention(Device& device, const KvReader& reader, const Batch& batch, Rows queries,
                                   float scale, std::span<const float> sinks, Rows out) {
  AttentionOp op(device.kernels, reader, batch, queries, scale, sinks, out);
  const int threads = device.pool.size();
  std::vector<QueryBlock> blocks = cut_blocks(op, reader, batch, threads);
  // A block with much more work than the others would leave threads idle, so its segments become separate tasks. Both
  // ways merge the same splits in the same order, and so give the same bits.
  const int64_t fair = threads == 1 ? INT64_MAX : ceil_div<int64_t>(count_splits(blocks), 4 * threads);
  const auto long_blocks =
      std::partition(blocks.begin(), blocks.end(), [&](const QueryBlock& block) { return block.segments <= fair; });
  attend_by_block(device, op, {blocks.begin(), long_blocks});
  blocks.erase(blocks.begin(), long_blocks);
  if (blocks.empty()) return nullptr;
  return [waves = std::make_shared<SplitWaves>(device, std::move(op), std::move(blocks))](int task) {
    waves->merge(task);
  };
}

void split_attention(Device& device, const KvReader& reader, const Batch& batch, Rows queries, float scale,
                     std::span<const float> sinks, Rows out) {
  if (const PendingMerge merge = start_split_attention(device, reader, batch, queries, scale, sinks, out)) {
    device.pool.for_each(queries.width / reader.key_size * batch.tokens.size(), merge);
  }
}

void record_split_attention(Schedule& schedule, std::vector<Use> inputs, int heads, Rows out,
                            std::function<PendingMerge(Step&)> start) {
  PendingMerge* const merge = &schedule.device.pending_merge;
  inputs.insert(inputs.end(), {writes(merge), writes(out.data)});
  schedule.add(
      {.uses = inputs, .run = [=](Step& step, Part) { *merge = start(step); }, .seconds = &Costs::attention_seconds});
  schedule.add({.uses = {reads(merge), writes(out.data).by_part()},
                .parts = heads,
                .count_tasks = [=](Step& step) { return *merge ? heads * step.rows : 0; },
                .run_tasks = each_task([=](Step&, int task) { (*merge)(task); }),
                .seconds = &Costs::attention_seconds});
}

}  // namespace kt
