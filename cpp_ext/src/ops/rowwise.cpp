#include "ops/rowwise.h"

#include <cmath>
#include <numeric>

namespace kt {
namespace {

template <int kStep>
void rotate(const float* __restrict x, const float* __restrict angles, int pairs, int partner, float* __restrict out) {
  for (int pair = 0; pair < pairs; ++pair) {
    const float a = x[pair * kStep], b = x[pair * kStep + partner], cosine = angles[pair], sine = angles[pairs + pair];
    out[pair * kStep] = a * cosine - b * sine;
    out[pair * kStep + partner] = b * cosine + a * sine;
  }
}

// Both kinds of RoPE go through this, so that for text they give the same bits.
template <class PositionOfPair>
void fill_angles(PositionOfPair position_of, std::span<const float> frequencies, float magnitude, float* out) {
  for (size_t pair = 0; pair < frequencies.size(); ++pair) {
    const float angle = position_of(pair) * frequencies[pair];  // in float32, as the models were trained
    out[pair] = std::cos(angle) * magnitude;
    out[frequencies.size() + pair] = std::sin(angle) * magnitude;
  }
}

}  // namespace

void embed(Device& device, const Matrices& table, std::span<const int32_t> tokens, float scale, Rows out) {
  for_each_row(device, tokens.size(), [&](int row) {
    table.dequantise_row(tokens[row], out[row]);
    for (float& value : std::span(out[row], out.width)) value *= scale;
  });
}

void rms_norm(Device& device, Rows x, int tokens, std::span<const float> weight, float epsilon, int head_size,
              Rows out) {
  const int size = std::min<int>(weight.size(), head_size);
  const bool is_by_head = int(weight.size()) > head_size;
  for_each_row(device, tokens, [&](int token) {
    for (int first = 0; first < x.width; first += head_size) {
      const float* head = x[token] + first;
      device.kernels.rms_norm(head, &weight[is_by_head ? first : 0], size, epsilon, out[token] + first);
      std::copy(head + size, head + head_size, out[token] + first + size);
    }
  });
}

void layer_norm(Device& device, Rows x, int tokens, std::span<const float> weight, std::span<const float> bias,
                float epsilon, Rows out) {
  for_each_row(device, tokens, [&](int token) {
    const float mean = std::accumulate(x[token], x[token] + x.width, 0.0f) / x.width;
    for (int index = 0; index < x.width; ++index) out[token][index] = x[token][index] - mean;
    device.kernels.rms_norm(out[token], weight.data(), x.width, epsilon, out[token]);
    device.kernels.axpby(out[token], 1, bias.data(), 1, x.width, out[token]);
  });
}

void rope_angles(Device& device, std::span<const int32_t> positions, std::span<const float> frequencies,
                 float magnitude, int lag, Rows out) {
  for_each_row(device, positions.size(), [&](int token) {
    fill_angles([&](size_t) { return float(positions[token] - lag); }, frequencies, magnitude, out[token]);
  });
}

void mrope_angles(Device& device, Rows positions, int tokens, std::span<const int32_t> axes,
                  std::span<const float> frequencies, float magnitude, Rows out) {
  for_each_row(device, tokens, [&](int token) {
    fill_angles([&](size_t pair) { return positions[token][axes[pair]]; }, frequencies, magnitude, out[token]);
  });
}

void rope(Device& device, Rows x, int tokens, Rows angles, int head_size, int offset, bool interleaved, Rows out) {
  const int pairs = angles.width / 2;
  for_each_row(device, tokens, [&](int token) {
    if (angles.width < head_size) std::copy_n(x[token], x.width, out[token]);
    for (int first = offset; first < x.width; first += head_size) {
      if (interleaved) {
        rotate<2>(x[token] + first, angles[token], pairs, 1, out[token] + first);
      } else {
        rotate<1>(x[token] + first, angles[token], pairs, pairs, out[token] + first);
      }
    }
  });
}

void gate(Device& device, Rows x, int tokens, Rows gates, bool is_silu, Rows out) {
  for_each_row(device, tokens,
               [&](int token) { device.kernels.gate(x[token], gates[token], is_silu, x.width, out[token]); });
}

void activate(Device& device, Rows x, int tokens, Function function, float inner, float outer, Rows out) {
  for_each_row(device, tokens,
               [&](int token) { device.kernels.activate(x[token], function, inner, outer, x.width, out[token]); });
}

void concatenate(Device& device, std::span<const Rows> parts, int tokens, Rows out) {
  for_each_row(device, tokens, [&](int token) {
    float* next = out[token];
    for (const Rows& part : parts) next = std::copy_n(part[token], part.width, next);
  });
}

void add(Device& device, Rows x, int tokens, Rows y, float scale, Rows out) {
  for_each_row(device, tokens,
               [&](int token) { device.kernels.axpby(x[token], 1, y[token], scale, x.width, out[token]); });
}

void sum_parts(Device& device, Rows x, int tokens, std::span<const float> bias, Rows out) {
  for_each_row(device, tokens, [&](int token) {
    std::copy_n(x[token], out.width, out[token]);
    for (int first = out.width; first < x.width; first += out.width) {
      device.kernels.axpby(out[token], 1, x[token] + first, 1, out.width, out[token]);
    }
    if (!bias.empty()) device.kernels.axpby(out[token], 1, bias.data(), 1, out.width, out[token]);
  });
}

void select_rows(Device& device, Rows x, std::span<const int32_t> rows, Rows out) {
  for_each_row(device, rows.size(), [&](int row) { std::copy_n(x[rows[row]], x.width, out[row]); });
}

}  // namespace kt
