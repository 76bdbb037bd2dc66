// A model's step, recorded once as operations on fixed buffers and then replayed for any batch.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "ops/attention.h"
#include "ops/channel.h"
#include "ops/delta_net.h"
#include "ops/expanded_mla.h"
#include "ops/linear.h"
#include "ops/routing.h"
#include "ops/schedule.h"
#include "ops/sparse_attention.h"
#include "ops/streams.h"

namespace kt {

// Owns the recorded operations, and shares the weights, caches and channels that they name. The buffers belong to the
// caller, who keeps them alive, each with at least `capacity()` rows. Two buffers are the same, or do not overlap.
//
// Recording checks every shape, and running checks every index, so that the operations need check nothing.
class Program {
 public:
  Program(std::shared_ptr<Device> device, int max_tokens, int max_outputs);

  // The rows that a buffer needs at this point of the recording.
  int capacity() const { return selection_ ? max_outputs_ : max_tokens_; }
  int max_outputs() const { return max_outputs_; }

  void embed(std::shared_ptr<Matrices> table, float scale, Rows out);
  void rms_norm(Rows x, std::vector<float> weight, float epsilon, int head_size, Rows out);
  void layer_norm(Rows x, std::vector<float> weight, std::vector<float> bias, float epsilon, Rows out);
  void linear(Rows x, std::vector<Projection> projections);
  void rope_angles(std::vector<float> frequencies, float magnitude, int lag, Rows out);
  void mrope_angles(Rows positions, std::vector<int32_t> axes, std::vector<float> frequencies, float magnitude,
                    Rows out);
  void rope(Rows x, Rows angles, int head_size, int offset, bool interleaved, Rows out);
  void write_cache(std::shared_ptr<KvCache> cache, Rows keys, Rows values);
  void attend(std::shared_ptr<KvCache> cache, Rows queries, float scale, std::vector<float> sinks, Rows out,
              int longest_chunk = INT32_MAX, std::optional<Rows> ends = std::nullopt);
  // Overwrites the rows of `out` that belong to longer chunks, which `attend` may then skip.
  void attend_expanded(std::shared_ptr<KvCache> cache, LatentExpansion weights, int longest_absorbed, Rows queries,
                       float scale, Rows out);
  void write_entries(std::shared_ptr<SparseCache> cache, Rows keys, Rows values);
  void compress(std::shared_ptr<SparseCache> cache, int ratio, std::vector<float> position_bias, Rows out);
  void select(std::shared_ptr<SparseCache> keys, IndexerRule rule, Rows queries, std::optional<Rows> head_weights,
              Selection out);
  void attend_sparse(std::vector<Source> sources, Rows queries, float scale, std::vector<float> sinks, Rows out);
  void convolve(std::shared_ptr<Convolution> convolution, Rows x, Rows out);
  // If its input is the output of the operation just before, a convolution, the two may become one operation. That
  // output is then never written.
  void delta_rule(std::shared_ptr<DeltaRule> rule, DeltaInputs inputs, Rows out);
  void gate(Rows x, Rows gates, bool is_silu, Rows out);
  void activate(Rows x, Function function, float inner, float outer, Rows out);
  void concatenate(std::vector<Rows> parts, Rows out);
  void merge_streams(Rows streams, std::optional<Rows> weights, Rows out);
  void spread(SpreadInputs inputs, Rows out);
  void stream_weights(StreamRule rule, Rows logits, std::vector<Rows> outs);
  void match_streams(Rows keys, Rows queries, Rows out);
  void route(RoutingRule rule, Rows logits, std::optional<Rows> hashed, Routing out);
  void experts(ExpertLayer layer, Rows x, std::optional<Routing> routing, Rows out);
  // `experts`, with its time and bytes added to the costs.
  void routed_experts(ExpertLayer layer, Rows x, Routing routing, Rows out);
  // Adds one to an expert's entry in `load` for each token that goes to it.
  void count_routing(Routing routing, std::span<int64_t> load);
  void submit(std::shared_ptr<Channel> channel, int layer, Rows x, Routing routing);
  void wait(std::shared_ptr<Channel> channel, Rows out);
  void add(Rows x, Rows y, float scale, Rows out);
  void sum_parts(Rows x, std::vector<float> bias, Rows out);
  // Later operations see only the rows that `run` is asked to output.
  void select_outputs(Rows x, Rows out);

  void run(const Batch& batch, std::span<const int32_t> outputs);
  // `run` on this thread alone, with its loops cut for that many threads and timed.
  std::vector<TracedLoop> trace(const Batch& batch, std::span<const int32_t> outputs, int threads) {
    return device_->pool.trace(threads, [&] { run(batch, outputs); });
  }
  // Repeats the operations from select_outputs on, for other rows of the last batch.
  void rerun_outputs(std::span<const int32_t> outputs);

  // For each chunk of the last batch, whether all its keys, values and states were finite.
  const std::vector<bool>& finite_chunks() const { return finite_chunks_; }
  // Since the last call. A channel keeps its own.
  Costs take_costs() { return std::exchange(costs_, {}); }

 private:
  // What a chunk's table for a cache group is checked against. A group's layers are all alike.
  struct Group {
    int pages, window;
    int page_size;  // in tokens; 0 for slots of state
    bool operator==(const Group&) const = default;
  };

  struct RecordedConvolution {
    std::shared_ptr<Convolution> convolution;
    Rows x, out;
  };

  struct OutputSelection {
    Rows x, out;
  };

  void record_last_convolution();
  // Where the next operation goes.
  Schedule& schedule();
  // An operation that may touch anything, and so runs after all earlier ones and before all later ones.
  void record(std::function<void(Step&)> operation) { record_timed(operation, nullptr); }
  // One that treats each value of these equally wide buffers by itself, and writes only the last of them.
  void record_elementwise(const std::vector<Rows>& buffers, std::function<void(Step&, Part)> operation);
  // Notes that the next operation uses this cache, so that every batch is checked against it.
  void use(const LayerPages& cache, int window = 0, int page_size = 0);
  void use(const SparseCache& cache) { use(cache, cache.window, cache.tokens_per_page()); }
  void record_timed(std::function<void(Step&)> operation, double Costs::* seconds = &Costs::attention_seconds);
  void check_outputs(std::span<const int32_t> outputs) const;

  std::shared_ptr<Device> device_;
  int max_tokens_, max_outputs_;
  int vocabulary_size_ = INT32_MAX, last_batch_size_ = 0;
  std::map<int, Group> groups_;
  std::optional<RecordedConvolution> last_convolution_;  // held back, in case a delta rule follows
  std::optional<OutputSelection> selection_;
  Schedule for_all_rows_, for_outputs_;
  std::vector<bool> finite_chunks_;
  Costs costs_;
};

void check_expert_layer(const ExpertLayer& layer, int hidden_size);

}  // namespace kt
