#include "ops/experts.h"

#include <cstdlib>
#include <utility>

#include "ops/linear.h"

namespace kt {
namespace {

constexpr int kFewTokens = 32;

// A token that is routed to some expert, and its routing weight there.
struct RoutedToken {
  int token;
  float weight;
};

// A range of at most kTokenBlock routed tokens of one expert, which is what one matmul call takes.
struct ExpertBlock {
  const ExpertLayer* stack;
  int expert;  // within the stack
  int first;
  int count;
  int first_strip;  // how many strips of gate the blocks before it have
};

// Where the model's expert comes, counting through the stacks in turn, or -1 if none holds it.
int find_expert(std::span<const ExpertLayer> stacks, int number) {
  int before = 0;
  for (const ExpertLayer& stack : stacks) {
    if (number >= stack.first_expert) {
      const auto [index, rest] = std::div(number - stack.first_expert, stack.expert_step);
      if (rest == 0 && index < stack.gate->count()) return before + index;
    }
    before += stack.gate->count();
  }
  return -1;
}

// A step's routing, sorted by expert with a counting sort and cut into blocks, so that the matmuls are grouped by
// expert.
struct SortedTokens {
  std::vector<RoutedToken> routed;  // by expert, then by token
  std::vector<ExpertBlock> blocks;
  int inner_strips;     // of all blocks
  size_t weight_bytes;  // of the experts that have any tokens

  void build(std::span<const ExpertLayer> stacks, int tokens, const Routing* routing) {
    thread_local std::vector<int> cursors;
    int experts = 0;
    for (const ExpertLayer& stack : stacks) experts += stack.gate->count();
    const auto for_each_routed = [&](const auto& body) {
      for (int token = 0; token < tokens; ++token) {
        for (int choice = 0; choice < (routing ? routing->experts.width : 1); ++choice) {
          const int expert = routing ? find_expert(stacks, routing->experts[token][choice]) : 0;
          if (expert >= 0) body(expert, RoutedToken{token, routing ? routing->weights[token][choice] : 1});
        }
      }
    };
    cursors.assign(experts, 0);
    for_each_routed([&](int expert, RoutedToken) { ++cursors[expert]; });
    blocks.clear();
    inner_strips = weight_bytes = 0;
    int total = 0, *cursor = cursors.data();
    for (const ExpertLayer& stack : stacks) {
      for (int expert = 0; expert < stack.gate->count(); ++expert) {
        const int count = std::exchange(*cursor++, total);
        if (count) add_blocks(stack, expert, total, count);
        total += count;
      }
    }
    routed.resize(total);
    for_each_routed([&](int expert, RoutedToken entry) { routed[cursors[expert]++] = entry; });
  }

  void add_blocks(const ExpertLayer& stack, int expert, int first, int count) {
    const int pieces = ceil_div(count, kTokenBlock);
    for (int piece = 0; piece < pieces; ++piece) {
      const int begin = count * piece / pieces, end = count * (piece + 1) / pieces;
      blocks.push_back({&stack, expert, first + begin, end - begin, inner_strips});
      inner_strips += stack.gate->strips();
    }
    for (const Matrices* weights : {stack.gate.get(), stack.up.get(), stack.down.get()}) {
      weight_bytes += weights->rows() * weights->row_bytes();
    }
  }

  // Strips are numbered through the blocks in turn.
  size_t block_of(int inner_strip) const {
    return std::ranges::upper_bound(blocks, inner_strip, {}, &ExpertBlock::first_strip) - blocks.begin() - 1;
  }
};

int widest_inner(std::span<const ExpertLayer> stacks) {
  int widest = 0;
  for (const ExpertLayer& stack : stacks) widest = std::max(widest, stack.down->columns());
  return widest;
}

Activations::Kinds input_kinds(const ExpertLayer& layer) {
  return Activations::Kinds().add(layer.gate->format()).add(layer.up->format());
}

Activations::Kinds hidden_kinds(const ExpertLayer& layer) { return Activations::Kinds().add(layer.down->format()); }

// One layer's experts, the step's routing, and the work that the tasks of its two loops do. `inputs_` has a row for
// each token. `hidden_` has one for each routed token, or if `is_dense` for each token.
class ExpertsOp {
 public:
  ExpertsOp(Device& device, std::span<const ExpertLayer> stacks, const SortedTokens& sorted, const Activations& inputs,
            const Activations& hidden, bool is_dense)
      : kernels_(device.kernels),
        pool_(device.pool),
        clamp_(stacks[0].clamp),
        activate_(stacks[0].is_gelu ? kernels_.geglu : kernels_.swiglu),
        output_strips_(stacks[0].down->strips()),
        is_dense_(is_dense),
        sorted_(sorted),
        inputs_(inputs),
        hidden_(hidden) {}

  // Some strips of the gate and up projections, which are numbered through the blocks.
  void gate_up(int begin, int end) const {
    const bool ends_share = pool_.ends_share(end - 1, sorted_.inner_strips);
    for (size_t index = sorted_.block_of(begin); begin < end; ++index) {
      const ExpertBlock &block = sorted_.blocks[index], &next = block_after(index);
      const Matrices &gate = *block.stack->gate, &up = *block.stack->up;
      for (int strip = begin - block.first_strip; strip < gate.strips() && begin < end; ++strip, ++begin) {
        const std::byte* upcoming =
            strip + 1 < gate.strips() ? gate.locate(block.expert, strip + 1) : next.stack->gate->locate(next.expert, 0);
        gate_up_strip(block, gate, up, strip, ends_share && begin + 1 == end ? nullptr : upcoming);
      }
    }
  }

  // Each task reads all of the hidden activations. When those are many, wider tasks read them less often.
  int count_down_tasks(int tokens) const {
    return tokens < kFewTokens ? output_strips_ : std::min(output_strips_, 4 * pool_.size());
  }

  // The down projection and the weighted sum, for some strips of every token's output. One task takes these columns
  // through all experts, so the order of the sum does not depend on the threads.
  void down(int first_task, int end_task, int tokens, Rows out) const {
    const int tasks = count_down_tasks(tokens);
    const int begin = output_strips_ * first_task / tasks, end = output_strips_ * end_task / tasks;
    const int after = pool_.ends_share(end_task - 1, tasks) ? output_strips_ : end;
    for (int token = 0; token < tokens; ++token) {
      std::fill(out[token] + begin * kStripRows, out[token] + std::min(end * kStripRows, out.width), 0.0f);
    }
    for (size_t index = 0; index < sorted_.blocks.size(); ++index) {
      const ExpertBlock &block = sorted_.blocks[index], &next = block_after(index);
      const Matrices& weights = *block.stack->down;
      const ExpertBiases* biases = block.stack->biases.get();
      const int next_begin = index + 1 < sorted_.blocks.size() ? begin : after;
      const std::byte* rows[kTokenBlock];
      for (int entry = 0; entry < block.count; ++entry)
        rows[entry] = hidden_.get(hidden_row(block, entry), weights.format());
      for (int strip = begin; strip < end; ++strip) {
        const std::byte* upcoming = strip + 1 < end ? weights.locate(block.expert, strip + 1)
                                                    : next.stack->down->locate(next.expert, next_begin);
        alignas(kCacheLine) float outputs[kTokenBlock * kStripRows];
        weights.matmul(block.expert, strip, rows, block.count, outputs, upcoming);
        if (biases) add_bias(biases->down, weights.rows(), block, strip, outputs);
        add_weighted(block, outputs, strip * kStripRows, out);
      }
    }
  }

 private:
  const ExpertBlock& block_after(size_t block) const {
    return sorted_.blocks[block + 1 < sorted_.blocks.size() ? block + 1 : 0];
  }

  int hidden_row(const ExpertBlock& block, int entry) const {
    return is_dense_ ? sorted_.routed[block.first + entry].token : block.first + entry;
  }

  // The SwiGLU goes straight into the form that `down` reads.
  void gate_up_strip(const ExpertBlock& block, const Matrices& gate, const Matrices& up, int strip,
                     const std::byte* upcoming) const {
    alignas(kCacheLine) float gated[kTokenBlock * kStripRows], linear[kTokenBlock * kStripRows];
    project_inputs(gate, block, strip, gated, up.locate(block.expert, strip));
    project_inputs(up, block, strip, linear, upcoming);
    if (const ExpertBiases* biases = block.stack->biases.get()) {
      add_bias(biases->gate, gate.rows(), block, strip, gated);
      add_bias(biases->up, up.rows(), block, strip, linear);
    }
    if (clamp_) {
      kernels_.clamped_swiglu(gated, linear, block.count * kStripRows, *clamp_);
    } else {
      activate_(gated, linear, block.count * kStripRows);
    }
    for (int entry = 0; entry < block.count; ++entry) {
      hidden_.set(hidden_row(block, entry), strip * kStripRows, gated + entry * kStripRows, kStripRows);
    }
  }

  void project_inputs(const Matrices& weights, const ExpertBlock& block, int strip, float* out,
                      const std::byte* upcoming) const {
    const std::byte* rows[kTokenBlock];
    for (int entry = 0; entry < block.count; ++entry) {
      rows[entry] = inputs_.get(sorted_.routed[block.first + entry].token, weights.format());
    }
    weights.matmul(block.expert, strip, rows, block.count, out, upcoming);
  }

  static void add_bias(const std::vector<float>& biases, int rows, const ExpertBlock& block, int strip,
                       float* outputs) {
    const float* bias = &biases[size_t(block.expert) * rows + strip * kStripRows];
    const int count = std::min(kStripRows, rows - strip * kStripRows);
    for (int entry = 0; entry < block.count; ++entry, outputs += kStripRows) {
      for (int row = 0; row < count; ++row) outputs[row] += bias[row];
    }
  }

  void add_weighted(const ExpertBlock& block, const float* outputs, int column, Rows out) const {
    const int count = std::min(kStripRows, out.width - column);
    for (const auto& [token, weight] : std::span(sorted_.routed).subspan(block.first, block.count)) {
      kernels_.axpby(out[token] + column, 1.0f, outputs, weight, count, out[token] + column);
      outputs += kStripRows;
    }
  }

  const Kernels& kernels_;
  const ThreadPool& pool_;
  const std::optional<Clamp> clamp_;
  const decltype(Kernels::swiglu) activate_;
  const int output_strips_;
  const bool is_dense_;
  const SortedTokens& sorted_;
  const Activations inputs_, hidden_;
};

// What the two stages of a recorded layer share.
struct RecordedExperts {
  RecordedExperts(Device& device, const ExpertLayer& layer, const Activations& inputs, const Activations& hidden,
                  bool is_dense)
      : layer(layer), op(device, {&layer, 1}, sorted, inputs, hidden, is_dense) {}

  void sort(int tokens, const std::optional<Routing>& routing) {
    sorted.build({&layer, 1}, tokens, routing ? &*routing : nullptr);
  }

  const ExpertLayer layer;
  SortedTokens sorted;
  const ExpertsOp op;
};

void add_routing(const std::optional<Routing>& routing, Stage& stage) {
  if (routing) stage.uses.insert(stage.uses.end(), {reads(routing->experts.data), reads(routing->weights.data)});
}

}  // namespace

void record_experts(Schedule& schedule, const ExpertLayer& layer, Rows x, std::optional<Routing> routing, Rows out,
                    bool is_counted) {
  // A gated shared expert has a routing, but only for its weight. So its gate_up runs beside the router.
  const bool is_dense = !routing || (layer.gate->count() == 1 && !is_counted);
  const std::optional<Routing> early = is_dense ? std::nullopt : routing, late = is_dense ? routing : std::nullopt;
  const Activations inputs = record_inputs(schedule, x, input_kinds(layer));
  const Activations hidden(schedule.device, is_dense ? "dense hidden" : "routed hidden", hidden_kinds(layer),
                           schedule.max_rows, early ? early->experts.width : 1, layer.down->columns());
  const auto experts = std::make_shared<RecordedExperts>(schedule.device, layer, inputs, hidden, is_dense);
  double Costs::* const seconds = is_counted ? &Costs::expert_seconds : nullptr;

  Stage gate_up{.uses = {reads(inputs.data()), writes(hidden.data())}, .seconds = seconds};
  gate_up.count_tasks = [=](Step& step) {
    experts->sort(step.rows, early);
    if (is_counted) step.costs.expert_bytes += experts->sorted.weight_bytes;
    return experts->sorted.inner_strips;
  };
  gate_up.run_tasks = [=](Step&, int begin, int end) { experts->op.gate_up(begin, end); };
  add_routing(early, gate_up);
  schedule.add(gate_up);

  Stage down{
      .uses = {reads(hidden.data()), writes(out.data).by_part()}, .parts = strips_of(out.width), .seconds = seconds};
  down.count_tasks = [=](Step& step) {
    if (late) experts->sort(step.rows, late);
    return experts->op.count_down_tasks(step.rows);
  };
  down.run_tasks = [=](Step& step, int begin, int end) { experts->op.down(begin, end, step.rows, out); };
  add_routing(late, down);
  schedule.add(down);
}

size_t run_experts(Device& device, std::span<const ExpertLayer> stacks, Rows x, int tokens, const Routing* routing,
                   Rows out) {
  thread_local SortedTokens sorted;
  sorted.build(stacks, tokens, routing);
  const int hidden_size = stacks[0].gate->columns();
  const Activations inputs(device.kernels, device.inputs, input_kinds(stacks[0]), tokens, hidden_size);
  const Activations hidden(device.kernels, device.intermediates, hidden_kinds(stacks[0]), sorted.routed.size(),
                           widest_inner(stacks));
  const ExpertsOp op(device, stacks, sorted, inputs, hidden, /*is_dense=*/false);
  for_each_row(device, tokens, [&](int token) { inputs.set(token, 0, x[token], hidden_size); });
  device.pool.for_each_run(sorted.inner_strips, [&](int begin, int end) { op.gate_up(begin, end); });
  device.pool.for_each_run(op.count_down_tasks(tokens), [&](int begin, int end) { op.down(begin, end, tokens, out); });
  return sorted.weight_bytes;
}

}  // namespace kt
