#include "ops/experts.h"

#include <cstdlib>
#include <utility>

#include "ops/activations.h"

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
// expert. Each calling thread reuses one, to keep its allocations.
struct SortedTokens {
  std::vector<RoutedToken> routed;  // by expert, then by token
  std::vector<ExpertBlock> blocks;
  std::vector<int> cursors;
  int inner_strips;     // of all blocks
  size_t weight_bytes;  // of the experts that have any tokens

  void build(std::span<const ExpertLayer> stacks, int tokens, const Routing* routing) {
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

// The arguments of one call of `run_experts`, and the work that its tasks do. The activations live in the device's
// scratch: `inputs_` has a row for each token, and `hidden_` one for each routed token.
class ExpertsOp {
 public:
  ExpertsOp(Device& device, std::span<const ExpertLayer> stacks, const SortedTokens& sorted, int tokens)
      : kernels_(device.kernels),
        hidden_size_(stacks[0].gate->columns()),
        clamp_(stacks[0].clamp),
        activate_(stacks[0].is_gelu ? kernels_.geglu : kernels_.swiglu),
        sorted_(sorted),
        tokens_(tokens),
        inputs_(kernels_, device.inputs, Activations::Kinds().add(stacks[0].gate->format()).add(stacks[0].up->format()),
                tokens, hidden_size_),
        hidden_(kernels_, device.intermediates, Activations::Kinds().add(stacks[0].down->format()),
                sorted.routed.size(), widest_inner(stacks)) {}

  void prepare_input(int token, const float* x) const { inputs_.set(token, 0, x, hidden_size_); }

  // One strip of the gate and up projections. Their SwiGLU goes straight into the form that `down` reads.
  void gate_up(int inner_strip) const {
    const size_t block_index = sorted_.block_of(inner_strip);
    const ExpertBlock &block = sorted_.blocks[block_index], &next = block_after(block_index);
    const Matrices &gate = *block.stack->gate, &up = *block.stack->up;
    const int strip = inner_strip - block.first_strip;
    alignas(kCacheLine) float gated[kTokenBlock * kStripRows], linear[kTokenBlock * kStripRows];
    const std::byte* upcoming =
        strip + 1 < gate.strips() ? gate.locate(block.expert, strip + 1) : next.stack->gate->locate(next.expert, 0);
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
      hidden_.set(block.first + entry, strip * kStripRows, gated + entry * kStripRows, kStripRows);
    }
  }

  // The down projection and the weighted sum, for strips [begin, end) of every token's output. One task takes these
  // columns through all experts, so the order of the sum does not depend on the threads.
  void down(int begin, int end, Rows out) const {
    for (int token = 0; token < tokens_; ++token) {
      std::fill(out[token] + begin * kStripRows, out[token] + std::min(end * kStripRows, out.width), 0.0f);
    }
    for (size_t index = 0; index < sorted_.blocks.size(); ++index) {
      const ExpertBlock &block = sorted_.blocks[index], &next = block_after(index);
      const Matrices& weights = *block.stack->down;
      const ExpertBiases* biases = block.stack->biases.get();
      const int next_begin = index + 1 < sorted_.blocks.size() ? begin : end;
      const std::byte* rows[kTokenBlock];
      for (int entry = 0; entry < block.count; ++entry)
        rows[entry] = hidden_.get(block.first + entry, weights.format());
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
  const ExpertBlock& block_after(size_t block) const { return sorted_.blocks[(block + 1) % sorted_.blocks.size()]; }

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
  const int hidden_size_;
  const std::optional<Clamp> clamp_;
  const decltype(Kernels::swiglu) activate_;
  const SortedTokens& sorted_;
  const int tokens_;
  const Activations inputs_, hidden_;
};

}  // namespace

size_t run_experts(Device& device, const ExpertLayer& layer, Rows x, int tokens, const Routing* routing, Rows out) {
  return run_experts(device, {&layer, 1}, x, tokens, routing, out);
}

size_t run_experts(Device& device, std::span<const ExpertLayer> stacks, Rows x, int tokens, const Routing* routing,
                   Rows out) {
  thread_local SortedTokens sorted;
  sorted.build(stacks, tokens, routing);
  const ExpertsOp op(device, stacks, sorted, tokens);
  for_each_row(device, tokens, [&](int token) { op.prepare_input(token, x[token]); });
  device.pool.for_each(sorted.inner_strips, [&](int strip) { op.gate_up(strip); });

  // Each task reads all of the hidden activations. When those are many, wider tasks read them less often.
  const int strips = stacks[0].down->strips();
  const int tasks = tokens < kFewTokens ? strips : std::min(strips, 4 * device.pool.size());
  device.pool.for_each(tasks, [&](int task) { op.down(strips * task / tasks, strips * (task + 1) / tasks, out); });
  return sorted.weight_bytes;
}

}  // namespace kt
