// Operations that treat each token by itself and have no weight matrix to multiply by.
#pragma once

#include <span>

#include "ops/rows.h"
#include "weights/matrices.h"

namespace kt {

void embed(Device& device, const Matrices& table, std::span<const int32_t> tokens, float scale, Rows out);

// Normalises the first weight.size() values of each head, and passes the rest through. A weight that is wider than a
// head has a part for each head.
void rms_norm(Device& device, Rows x, int tokens, std::span<const float> weight, float epsilon, int head_size,
              Rows out);

void layer_norm(Device& device, Rows x, int tokens, std::span<const float> weight, std::span<const float> bias,
                float epsilon, Rows out);

// For each position less `lag`, the cosine of each frequency's angle and then the sines, all times `magnitude`.
void rope_angles(Device& device, std::span<const int32_t> positions, std::span<const float> frequencies,
                 float magnitude, int lag, Rows out);

// The same for multimodal RoPE (M-RoPE). A token has a row of positions, and `axes` says which each frequency takes.
void mrope_angles(Device& device, Rows positions, int tokens, std::span<const int32_t> axes,
                  std::span<const float> frequencies, float magnitude, Rows out);

// Rotates angles.width values of each head from `offset` on. A pair is adjacent if `interleaved`, else half apart.
void rope(Device& device, Rows x, int tokens, Rows angles, int head_size, int offset, bool interleaved, Rows out);

// out = x * sigmoid(gates), or x * silu(gates)
void gate(Device& device, Rows x, int tokens, Rows gates, bool is_silu, Rows out);

// out = outer * function(inner * x)
void activate(Device& device, Rows x, int tokens, Function function, float inner, float outer, Rows out);

void concatenate(Device& device, std::span<const Rows> parts, int tokens, Rows out);

// out = x + y * scale
void add(Device& device, Rows x, int tokens, Rows y, float scale, Rows out);

// out = the sum of x's equal parts, in order, and then of the bias if there is one
void sum_parts(Device& device, Rows x, int tokens, std::span<const float> bias, Rows out);

void select_rows(Device& device, Rows x, std::span<const int32_t> rows, Rows out);

}  // namespace kt
