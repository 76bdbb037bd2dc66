#include "ops/linear.h"

#include "ops/activations.h"

namespace kt {
namespace {

struct StripOf {
  const Projection* projection;
  int head;
  int strip;
};

// Strips are numbered through the heads of each projection in turn, which is their order in memory.
StripOf find_strip(const std::vector<Projection>& projections, int index) {
  for (const Projection& projection : projections) {
    const int strips = projection.weights->strips(), total = strips * projection.weights->count();
    if (index < total) return {&projection, index / strips, index % strips};
    index -= total;
  }
  return {&projections.front(), 0, 0};
}

void project(const StripOf& at, const Activations& inputs, int first_token, int tokens, const std::byte* upcoming) {
  const Matrices& weights = *at.projection->weights;
  const std::byte* rows[kTokenBlock] = {};
  for (int token = 0; token < tokens; ++token) {
    rows[token] = inputs.get((first_token + token) * weights.count() + at.head, weights.format());
  }
  alignas(kCacheLine) float outputs[kTokenBlock * kStripRows];
  weights.matmul(at.head, at.strip, rows, tokens, outputs, upcoming);

  const auto& [_, bias, out] = *at.projection;
  const int first_row = at.strip * kStripRows, count = std::min(kStripRows, weights.rows() - first_row);
  for (int token = 0; token < tokens; ++token) {
    float* to = out[first_token + token] + at.head * (out.width / weights.count()) + first_row;
    const float* from = outputs + token * kStripRows;
    for (int row = 0; row < count; ++row) to[row] = bias.empty() ? from[row] : from[row] + bias[first_row + row];
  }
}

}  // namespace

void linear(Device& device, Rows x, int tokens, const std::vector<Projection>& projections) {
  const int heads = projections.front().weights->count(), columns = projections.front().weights->columns();
  const int head_size = x.width / heads;
  Activations::Kinds kinds;
  int strips = 0;
  for (const Projection& projection : projections) {
    kinds.add(projection.weights->format());
    strips += heads * projection.weights->strips();
  }

  const Activations inputs(device.kernels, device.inputs, kinds, tokens * heads, columns);
  for_each_row(device, tokens * heads, [&](int row) {
    const float* head = x[row / heads] + row % heads * head_size;
    inputs.set(row, 0, head, columns);
    for (const auto& [weights, _, out] : projections) {
      std::copy(head + columns, head + head_size,
                out[row / heads] + row % heads * (out.width / heads) + weights->rows());
    }
  });

  const int blocks = ceil_div(tokens, kTokenBlock);
  device.pool.for_each(blocks * strips, [&](int task) {
    const int first = tokens * (task / strips) / blocks, end = tokens * (task / strips + 1) / blocks;
    const StripOf next = find_strip(projections, task % strips + 1);
    const std::byte* upcoming = next.projection->weights->locate(next.head, next.strip);
    project(find_strip(projections, task % strips), inputs, first, end - first, upcoming);
  });
}

}  // namespace kt
