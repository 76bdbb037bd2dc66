#include "ops/delta_net.h"

#include <atomic>
#include <cmath>

#include "ops/checks.h"

namespace kt {
namespace {

constexpr float kL2NormEpsilon = 1e-6f;
// A smaller decay is taken as zero. It would fill the state with denormals, on which some CPUs are 100 times slower.
constexpr float kSmallestDecay = 1e-20f;

template <class T>
T* workspace(const Schedule& schedule, const std::string& role, size_t width) {
  return reinterpret_cast<T*>(schedule.device.workspaces.get(role, {size_t(schedule.max_rows), width, sizeof(T)}));
}

// Where one layer's stages leave their results for `advance`.
struct DeltaWorkspace {
  float *convolved, *decays;
  DeltaGates* gates;
};

// One step's view of a recorded layer, and the work that its stages do.
class DeltaRuleOp {
 public:
  DeltaRuleOp(const Step& step, const DeltaRule& rule, const DeltaInputs& inputs, DeltaWorkspace workspace, Rows out)
      : kernels_(step.device.kernels),
        rule_(rule),
        shape_(rule.shape),
        inputs_(inputs),
        out_(out),
        rows_(step.rows),
        convolved_(workspace.convolved),
        decays_(workspace.decays),
        gates_(workspace.gates) {}

  // Gathers or convolves one head of the input, and normalises it if it is a query or a key.
  void prepare(const Chunk& chunk, int head) const {
    gather(chunk, head);
    if (head < 2 * shape_.key_heads) normalise(chunk, head);
  }

  void set_decay(int value_head, int row) const {
    rule_.decays(kernels_, value_head, inputs_.dt[row], decays(value_head, row));
    gates(value_head, row)->decay = *decays(value_head, row);
  }

  void set_beta(int value_head, int row) const {
    gates(value_head, row)->beta = sigmoid(inputs_.beta[row][value_head]);
  }

  // Runs the recurrence over the chunk, for one tile of a head's state. At each state to keep, the kernel reads one
  // slot and writes the next, so keeping a state costs no copy.
  void advance(const Chunk& chunk, int value_head, int column) const {
    thread_local Scratch scratch;
    const int cells = shape_.key_size * kStateColumns;
    float* spare = scratch.reserve<float>(cells);
    if (chunk.start == 0) std::fill_n(spare, cells, 0.0f);
    const float* before = chunk.start ? rule_.state(rule_.table(chunk)[0], value_head, column) : spare;
    int done = 0;
    const auto advance_to = [&](int count, float* after) {
      kernels_.delta_rule(tokens(chunk.first_row + done, count - done, value_head, column), before, after);
      before = after;
      done = count;
    };
    for (const auto& [count, slot] : chunk.kept_states) advance_to(count, rule_.state(slot, value_head, column));
    if (done < chunk.count) advance_to(chunk.count, spare);
  }

 private:
  // Each head's rows are together, since the recurrence streams through them once for each tile.
  float* convolved(int head, int row) const {
    return convolved_ + shape_.first_channel(head) * rows_ + size_t(row) * shape_.head_size(head);
  }
  float* decays(int value_head, int row) const {
    return decays_ + (size_t(value_head) * rows_ + row) * rule_.decays_per_head();
  }
  DeltaGates* gates(int value_head, int row) const { return gates_ + size_t(value_head) * rows_ + row; }

  void gather(const Chunk& chunk, int head) const {
    const Rows out{convolved(head, 0), size_t(shape_.head_size(head))};
    if (inputs_.convolution) return inputs_.convolution->apply(kernels_, chunk, head, inputs_.mixed, out);
    for (int row = chunk.first_row; row < chunk.first_row + chunk.count; ++row) {
      std::copy_n(inputs_.mixed[row] + shape_.first_channel(head), out.stride, out[row]);
    }
  }

  // L2-normalises keys and queries, and divides queries by sqrt(size). The L2 norm is the RMS times sqrt(size), so the
  // RMSNorm kernel does both with a constant weight.
  void normalise(const Chunk& chunk, int head) const {
    thread_local std::vector<float> weights;
    const int size = shape_.key_size;
    weights.assign(size, 1 / (head < shape_.key_heads ? size : std::sqrt(float(size))));
    for (int row = chunk.first_row; row < chunk.first_row + chunk.count; ++row) {
      kernels_.rms_norm(convolved(head, row), weights.data(), size, kL2NormEpsilon / size, convolved(head, row));
    }
  }

  DeltaTokens tokens(int first_row, int count, int value_head, int column) const {
    const int key_heads = shape_.key_heads;
    const int key_head =
        shape_.heads_are_tiled ? value_head % key_heads : value_head / (shape_.value_heads / key_heads);
    return {.count = count,
            .key_size = shape_.key_size,
            .columns = std::min(kStateColumns, shape_.value_size - column),
            .queries = convolved(key_head, first_row),
            .keys = convolved(key_heads + key_head, first_row),
            .gates = gates(value_head, first_row),
            .values = convolved(2 * key_heads + value_head, first_row) + column,
            .value_stride = size_t(shape_.value_size),
            .out = out_[first_row] + value_head * shape_.value_size + column,
            .out_stride = out_.stride,
            .channel_decays = rule_.decays_per_head() > 1 ? decays(value_head, first_row) : nullptr};
  }

  const Kernels& kernels_;
  const DeltaRule& rule_;
  const DeltaShape& shape_;
  const DeltaInputs& inputs_;
  const Rows out_;
  const int rows_;
  float *const convolved_, *const decays_;
  DeltaGates* const gates_;
};

// What the stages of a recorded layer share.
struct RecordedDeltaRule {
  std::shared_ptr<DeltaRule> rule;
  DeltaInputs inputs;
  DeltaWorkspace workspace;
  Rows out;

  DeltaRuleOp at(const Step& step) const { return {step, *rule, inputs, workspace, out}; }
};
using Recorded = std::shared_ptr<const RecordedDeltaRule>;

// Tasks go by head first, here and in `advance`, so that every thread's share has an equal part of a long chunk.
Stage prepare_stage(const Recorded& layer) {
  const DeltaShape shape = layer->rule->shape;
  Stage stage{.uses = {reads(layer->inputs.mixed.data).by_part(), writes(layer->workspace.convolved)},
              .parts = shape.key_size == shape.value_size ? shape.heads() : 1,
              .seconds = &Costs::attention_seconds};
  if (layer->inputs.convolution) stage.uses.push_back(writes(layer->inputs.convolution.get()));
  stage.count_tasks = [=](Step& step) { return shape.heads() * int(step.batch->chunks.size()); };
  stage.run_tasks = each_task([=](Step& step, int task) {
    const int chunks = step.batch->chunks.size();
    layer->at(step).prepare(step.batch->chunks[task % chunks], task / chunks);
  });
  return stage;
}

// `target` stands for the field of the gates that `set` writes.
Stage gates_stage(const Recorded& layer, Rows source, const void* target, void (DeltaRuleOp::*set)(int, int) const) {
  const int heads = layer->rule->shape.value_heads;
  const auto run = [=](Step& step, Part part) {
    const DeltaRuleOp op = layer->at(step);
    for_each_row(step.device, step.rows, [&](int row) {
      for (int head = 0; head < part.size(heads); ++head) (op.*set)(part.first(heads) + head, row);
    });
  };
  return {.uses = {reads(source.data).by_part(), writes(target)},
          .parts = heads,
          .run = run,
          .seconds = &Costs::attention_seconds};
}

Stage advance_stage(const Recorded& layer) {
  const auto& [convolved, decays, gates] = layer->workspace;
  const int heads = layer->rule->shape.value_heads, tiles = ceil_div(layer->rule->shape.value_size, kStateColumns);
  Stage stage{.uses = {reads(convolved), reads(decays), reads(&gates->decay), reads(&gates->beta),
                       writes(layer->rule.get()), writes(layer->out.data).by_part()},
              .parts = heads,
              .seconds = &Costs::attention_seconds};
  stage.count_tasks = [=](Step& step) { return heads * int(step.batch->chunks.size()) * tiles; };
  stage.run_tasks = each_task([=](Step& step, int task) {
    const int chunks = step.batch->chunks.size();
    layer->at(step).advance(step.batch->chunks[task / tiles % chunks], task / tiles / chunks,
                            task % tiles * kStateColumns);
  });
  return stage;
}

Stage finite_check_stage(Rows out, int heads) {
  const auto run = [=](Step& step, Part part) {
    const Rows values = part.of(out);
    for_each_row(step.device, step.rows, [&](int row) {
      if (!all_finite(values[row], values.width)) std::atomic_ref(step.finite_rows[row]).store(false);
    });
  };
  return {.uses = {reads(out.data).by_part()}, .parts = heads, .run = run, .seconds = &Costs::attention_seconds};
}

}  // namespace

DeltaRule::DeltaRule(int group, int slots, DeltaShape shape, std::vector<float> decay_rates, std::vector<float> dt_bias,
                     std::optional<float> decay_floor)
    : LayerPages(group),
      shape(shape),
      decay_rates_(std::move(decay_rates)),
      dt_bias_(std::move(dt_bias)),
      decay_floor_(decay_floor) {
  require(std::min({shape.key_heads, shape.value_heads, shape.key_size, shape.value_size}) > 0 &&
              shape.value_heads % shape.key_heads == 0,
          "a delta net's value heads must be a multiple of its key heads, and none may be empty");
  const size_t heads = shape.value_heads;
  const bool is_kda = dt_bias_.size() == heads * shape.key_size && shape.key_size <= kMaxChannelDecays;
  require(decay_rates_.size() == heads && (dt_bias_.size() == heads || is_kda),
          "a delta net's weights do not fit its shape");
  allocate(slots, heads * shape.key_size * shape.value_size * sizeof(float));
}

void DeltaRule::decays(const Kernels& kernels, int value_head, const float* dt, float* out) const {
  const int count = decays_per_head(), first = value_head * count;
  const float rate = decay_rates_[value_head];
  for (int index = 0; index < count; ++index) out[index] = dt[first + index] + dt_bias_[first + index];
  if (decay_floor_) {
    kernels.activate(out, Function::kSigmoid, -rate, *decay_floor_, count, out);
    kernels.activate(out, Function::kExp, 1, 1, count, out);
  } else {
    for (float& value : std::span(out, count)) value = std::exp(rate * softplus(value));
  }
  for (float& decay : std::span(out, count)) decay = decay < kSmallestDecay ? 0 : decay;
}

void record_delta_rule(Schedule& schedule, std::shared_ptr<DeltaRule> rule, const DeltaInputs& inputs, Rows out) {
  const int heads = rule->shape.value_heads;
  const DeltaWorkspace memory{workspace<float>(schedule, "delta heads", rule->shape.channels()),
                              workspace<float>(schedule, "delta decays", inputs.dt.width),
                              workspace<DeltaGates>(schedule, "delta gates", heads)};
  const Recorded layer = std::make_shared<RecordedDeltaRule>(RecordedDeltaRule{rule, inputs, memory, out});
  Stage decays = gates_stage(layer, inputs.dt, &memory.gates->decay, &DeltaRuleOp::set_decay);
  decays.uses.push_back(writes(memory.decays));
  schedule.add(prepare_stage(layer));
  schedule.add(decays);
  schedule.add(gates_stage(layer, inputs.beta, &memory.gates->beta, &DeltaRuleOp::set_beta));
  schedule.add(advance_stage(layer));
  schedule.add(finite_check_stage(out, heads));
}

}  // namespace kt
