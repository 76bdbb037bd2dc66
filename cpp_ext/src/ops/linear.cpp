#include "ops/linear.h"

namespace kt {
namespace {

// With more heads than this, one token's heads are worth sharing among the threads.
constexpr int kFewHeads = 16;

// Where a matmul finds each head of each token.
struct Inputs {
  const void* buffer;
  const std::byte* first;
  size_t token_stride, head_stride;
};

// Weights of floats take x as it is, unless its heads need padding.
bool reads_in_place(const Matrices& weights) {
  return !weights.format().quantised && weights.columns() % kFloatBlock == 0;
}

Inputs find_inputs(const Matrices& weights, Rows x, const std::optional<Activations>& prepared) {
  if (reads_in_place(weights)) {
    return {x.data, reinterpret_cast<const std::byte*>(x.data), x.stride * sizeof(float),
            x.width / weights.count() * sizeof(float)};
  }
  return {prepared->data(), prepared->get(0, weights.format()), weights.count() * prepared->stride(),
          prepared->stride()};
}

// The rows of `inputs` go by token, and then by head.
void prepare_heads(Device& device, Rows x, int tokens, int heads, Part part, const Activations& inputs,
                   std::span<const Projection> passing_to) {
  const int head_size = x.width / heads, columns = inputs.width;
  const auto prepare = [&](int token, int head) {
    const float* values = x[token] + head * head_size;
    inputs.set(token * heads + head, 0, values, columns);
    for (const auto& [weights, _, out] : passing_to) {
      std::copy(values + columns, values + head_size, out[token] + head * (out.width / heads) + weights->rows());
    }
  };
  const int first = part.first(heads), count = part.size(heads);
  if (count > kFewHeads) {
    return for_each_row(device, tokens * count, [&](int row) { prepare(row / count, first + row % count); });
  }
  for_each_row(device, tokens, [&](int token) {
    for (int head = first; head < first + count; ++head) prepare(token, head);
  });
}

int count_strips(const Projection& projection) { return projection.weights->count() * projection.weights->strips(); }

// A quotient and a remainder. One token and one head make the quotient zero, and that case is spared the division.
std::pair<int, int> divide(int number, int by) {
  return number < by ? std::pair{0, number} : std::pair{number / by, number % by};
}

// Strips are numbered through the heads, which is their order in memory.
const std::byte* locate(const Projection& projection, int number) {
  const auto [head, strip] = divide(number, projection.weights->strips());
  return head < projection.weights->count() ? projection.weights->locate(head, strip) : nullptr;
}

// What the thread that has this task reads next: the next strip, or its first of the projection that comes `after`.
const std::byte* find_upcoming(const ThreadPool& pool, const Projection& projection, const Projection* after, int task,
                               int tasks) {
  if (!pool.ends_share(task, tasks)) return locate(projection, divide(task + 1, count_strips(projection)).second);
  const int thread = int64_t{task} * pool.size() / tasks;
  return after ? locate(*after, ceil_div(count_strips(*after) * thread, pool.size())) : nullptr;
}

void store_strip(const float* from, const float* bias, int count, float* to) {
  if (bias) {
    for (int row = 0; row < count; ++row) to[row] = from[row] + bias[row];
  } else if (count == kStripRows) {
    std::memcpy(to, from, kStripRows * sizeof(float));  // a constant size needs no call
  } else {
    std::copy_n(from, count, to);
  }
}

// A task is one strip for one block of tokens. A small model's strip takes under a microsecond, so this must be short.
void project(const ThreadPool& pool, const Projection& projection, const Projection* after, const Inputs& inputs,
             int all_tokens, int begin, int end) {
  const auto& [matrices, bias, out] = projection;
  const Matrices& weights = *matrices;
  const int strips = count_strips(projection), blocks = ceil_div(all_tokens, kTokenBlock);
  for (int task = begin; task < end; ++task) {
    const auto [block, number] = divide(task, strips);
    const auto [head, strip] = divide(number, weights.strips());
    const int first_token = block ? all_tokens * block / blocks : 0;
    const int tokens = (block + 1 < blocks ? all_tokens * (block + 1) / blocks : all_tokens) - first_token;

    const std::byte* rows[kTokenBlock];
    for (int token = 0; token < tokens; ++token) {
      rows[token] = inputs.first + (first_token + token) * inputs.token_stride + head * inputs.head_stride;
    }
    alignas(kCacheLine) float outputs[kTokenBlock * kStripRows];
    weights.matmul(head, strip, rows, tokens, outputs, find_upcoming(pool, projection, after, task, blocks * strips));

    const int first_row = strip * kStripRows, count = std::min(kStripRows, weights.rows() - first_row);
    const int column = (head ? head * (out.width / weights.count()) : 0) + first_row;
    for (int token = 0; token < tokens; ++token) {
      store_strip(outputs + token * kStripRows, bias.empty() ? nullptr : &bias[first_row], count,
                  out[first_token + token] + column);
    }
  }
}

Activations make_inputs(const Schedule& schedule, Activations::Kinds kinds, int heads, int columns) {
  return {schedule.device, "matmul input", kinds, schedule.max_rows, heads, columns};
}

Activations record_head_inputs(Schedule& schedule, Rows x, Activations::Kinds kinds,
                               const std::vector<Projection>& projections) {
  const int heads = projections.front().weights->count(), columns = projections.front().weights->columns();
  const Activations inputs = make_inputs(schedule, kinds, heads, columns);
  const auto passing_to = x.width > heads * columns ? projections : std::vector<Projection>();
  Stage stage{
      .uses = {reads(x.data).by_part(), writes(inputs.data()).by_part()},
      .parts = heads,
      .run = [=](Step& step, Part part) { prepare_heads(step.device, x, step.rows, heads, part, inputs, passing_to); }};
  for (const Projection& projection : passing_to) stage.uses.push_back(writes(projection.out.data).by_part());
  passing_to.empty() ? schedule.add_unless_done(stage, x.data, inputs.data()) : schedule.add(stage);
  return inputs;
}

}  // namespace

Activations record_inputs(Schedule& schedule, Rows x, Activations::Kinds kinds) {
  const Activations inputs = make_inputs(schedule, kinds, 1, x.width);
  const auto run = [=](Step& step, Part part) {
    const Rows values = part.of(x);
    for_each_row(step.device, step.rows,
                 [&](int token) { inputs.set(token, part.first(x.width), values[token], values.width); });
  };
  schedule.add_unless_done(
      {.uses = {reads(x.data).by_part(), writes(inputs.data()).by_part()}, .parts = strips_of(x.width), .run = run},
      x.data, inputs.data());
  return inputs;
}

void record_linear(Schedule& schedule, Rows x, const std::vector<Projection>& projections) {
  Activations::Kinds kinds;
  for (const auto& [weights, _, out] : projections) {
    if (!reads_in_place(*weights)) kinds.add(weights->format());
  }
  const int heads = projections.front().weights->count(), columns = projections.front().weights->columns();
  const bool is_by_head = x.width > columns;
  std::optional<Activations> prepared;
  if (kinds.quantised || kinds.floats || x.width > heads * columns) {
    prepared.emplace(is_by_head ? record_head_inputs(schedule, x, kinds, projections)
                                : record_inputs(schedule, x, kinds));
  }
  // From the smallest up, which is the order in which a loop takes them.
  const auto sorted = std::make_shared<std::vector<Projection>>(projections);
  std::ranges::stable_sort(*sorted, {}, count_strips);
  for (size_t index = 0; index < sorted->size(); ++index) {
    const Projection& projection = (*sorted)[index];
    const Projection* after = index + 1 < sorted->size() ? &projection + 1 : nullptr;
    const int strips = count_strips(projection);
    const Inputs inputs = find_inputs(*projection.weights, x, prepared);
    schedule.add({
        .uses = {is_by_head ? reads(inputs.buffer).by_part() : reads(inputs.buffer),
                 writes(projection.out.data).by_part()},
        .parts = is_by_head ? heads : strips_of(projection.out.width),
        .count_tasks = [=](Step& step) { return ceil_div(step.rows, kTokenBlock) * strips; },
        .run_tasks =
            [=](Step& step, int begin, int end) {
              project(step.device.pool, (*sorted)[index], after, inputs, step.rows, begin, end);
            },
    });
  }
}

}  // namespace kt
