#include "ops/delta_net.h"

#include <cmath>

#include "ops/checks.h"

namespace kt {
namespace {

constexpr float kLengthEpsilon = 1e-6f;
// Multiplying by less would make denormals of the memory, which some CPUs take a hundred times longer over.
constexpr float kSmallestDecay = 1e-20f;

float softplus(float x) { return x > 20 ? x : std::log1p(std::exp(x)); }

class DeltaRun {
 public:
  DeltaRun(Device& device, const DeltaRule& rule, const DeltaInputs& inputs, int rows, Rows out)
      : kernels_(device.kernels),
        rule_(rule),
        shape_(rule.shape),
        inputs_(inputs),
        out_(out),
        rows_(rows),
        convolved_(device.intermediates.reserve<float>(rows * shape_.channels())),
        gates_(device.inputs.reserve<DeltaGates>(size_t(rows) * shape_.value_heads)) {}

  // All that one head of the input gives the recurrence.
  void prepare(const Chunk& chunk, int head) const {
    gather(chunk, head);
    if (head < 2 * shape_.key_heads) return normalise(chunk, head);
    const int value_head = head - 2 * shape_.key_heads;
    for (int row = chunk.first_row; row < chunk.first_row + chunk.count; ++row) {
      *gates(value_head, row) =
          rule_.gates(value_head, inputs_.steps[row][value_head], inputs_.strengths[row][value_head]);
    }
  }

  // One tile of a head's memory moves from slot to kept slot, so keeping a state costs no copy.
  void advance(const Chunk& chunk, int value_head, int column) const {
    thread_local Scratch scratch;
    const int cells = shape_.key_size * kMemoryColumns;
    float* spare = scratch.reserve<float>(cells);
    if (chunk.start == 0) std::fill_n(spare, cells, 0.0f);
    const float* before = chunk.start ? rule_.memory(rule_.table(chunk)[0], value_head, column) : spare;
    int done = 0;
    const auto advance_to = [&](int count, float* after) {
      kernels_.delta_rule(tokens(chunk.first_row + done, count - done, value_head, column), before, after);
      before = after;
      done = count;
    };
    for (const auto& [count, slot] : chunk.kept_states) advance_to(count, rule_.memory(slot, value_head, column));
    if (done < chunk.count) advance_to(chunk.count, spare);
  }

 private:
  // Each head's rows are together, since the recurrence streams through them once for each tile.
  float* convolved(int head, int row) const {
    return convolved_ + shape_.first_channel(head) * rows_ + size_t(row) * shape_.head_size(head);
  }
  DeltaGates* gates(int value_head, int row) const { return gates_ + size_t(value_head) * rows_ + row; }

  void gather(const Chunk& chunk, int head) const {
    const Rows out{convolved(head, 0), size_t(shape_.head_size(head))};
    if (inputs_.convolution) return inputs_.convolution->apply(kernels_, chunk, head, inputs_.mixed, out);
    for (int row = chunk.first_row; row < chunk.first_row + chunk.count; ++row) {
      std::copy_n(inputs_.mixed[row] + shape_.first_channel(head), out.stride, out[row]);
    }
  }

  // Keys get unit length, and queries that over the root of their size. A length is the RMS times that root.
  void normalise(const Chunk& chunk, int head) const {
    thread_local std::vector<float> weights;
    const int size = shape_.key_size;
    weights.assign(size, 1 / (head < shape_.key_heads ? size : std::sqrt(float(size))));
    for (int row = chunk.first_row; row < chunk.first_row + chunk.count; ++row) {
      kernels_.rms_norm(convolved(head, row), weights.data(), size, kLengthEpsilon / size, convolved(head, row));
    }
  }

  DeltaTokens tokens(int first_row, int count, int value_head, int column) const {
    const int key_heads = shape_.key_heads;
    const int key_head =
        shape_.heads_are_tiled ? value_head % key_heads : value_head / (shape_.value_heads / key_heads);
    return {.count = count,
            .key_size = shape_.key_size,
            .columns = std::min(kMemoryColumns, shape_.value_size - column),
            .queries = convolved(key_head, first_row),
            .keys = convolved(key_heads + key_head, first_row),
            .gates = gates(value_head, first_row),
            .values = convolved(2 * key_heads + value_head, first_row) + column,
            .value_stride = size_t(shape_.value_size),
            .out = out_[first_row] + value_head * shape_.value_size + column,
            .out_stride = out_.stride};
  }

  const Kernels& kernels_;
  const DeltaRule& rule_;
  const DeltaShape& shape_;
  const DeltaInputs& inputs_;
  const Rows out_;
  const int rows_;
  float* const convolved_;
  DeltaGates* const gates_;
};

}  // namespace

DeltaRule::DeltaRule(int group, int slots, DeltaShape shape, std::vector<float> decay_rates,
                     std::vector<float> step_biases)
    : LayerPages(group), shape(shape), decay_rates_(std::move(decay_rates)), step_biases_(std::move(step_biases)) {
  require(std::min({shape.key_heads, shape.value_heads, shape.key_size, shape.value_size}) > 0 &&
              shape.value_heads % shape.key_heads == 0,
          "a delta net's value heads must be a multiple of its key heads, and none may be empty");
  require(int(decay_rates_.size()) == shape.value_heads && int(step_biases_.size()) == shape.value_heads,
          "a delta net's weights do not fit its shape");
  allocate(slots, size_t(shape.value_heads) * shape.key_size * shape.value_size * sizeof(float));
}

DeltaGates DeltaRule::gates(int value_head, float step, float strength) const {
  const float decay = std::exp(decay_rates_[value_head] * softplus(step + step_biases_[value_head]));
  return {decay < kSmallestDecay ? 0 : decay, 1 / (1 + std::exp(-strength))};
}

void delta_rule(Device& device, const DeltaRule& rule, const Batch& batch, const DeltaInputs& inputs, Rows out,
                std::span<uint8_t> is_finite) {
  const DeltaRun run(device, rule, inputs, batch.tokens.size(), out);
  const int chunks = batch.chunks.size(), value_heads = rule.shape.value_heads;
  const int tiles = ceil_div(rule.shape.value_size, kMemoryColumns);
  // Tasks go by head first, so that every thread's share has an equal part of a long chunk.
  device.pool.for_each(rule.shape.heads() * chunks,
                       [&](int task) { run.prepare(batch.chunks[task % chunks], task / chunks); });
  device.pool.for_each(value_heads * chunks * tiles, [&](int task) {
    run.advance(batch.chunks[task / tiles % chunks], task / tiles / chunks, task % tiles * kMemoryColumns);
  });
  for_each_row(device, batch.tokens.size(), [&](int row) { is_finite[row] &= all_finite(out[row], out.width); });
}

}  // namespace kt
