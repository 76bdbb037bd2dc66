// The table of SIMD kernels. They are written once, compiled for each instruction set (see table.cpp), and chosen at
// start-up. The rest of the code calls them only through `Kernels`.
//
// Every kernel is batch-invariant: its result for a token does not depend on which other tokens it is given with.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>
#include <vector>

#include "kernels/kv_format.h"
#include "weights/format.h"

namespace kt {

// Activations are quantised in groups of this many.
constexpr int kGroupSize = 32;
// A matmul kernel takes one strip of this many weight rows at a time. Because that is the size of a group, a task can
// quantise its own strip of outputs as input for the next matmul.
constexpr int kStripRows = kGroupSize;

using Half = uint16_t;

// A group of activations quantised to int8, like ggml's Q8_1 block: value = scale * values[i].
struct alignas(8) ActivationGroup {
  int8_t values[kGroupSize];
  float scale;
  // Minus the sum of the first 16 values, of the last 16, and of all. A dot product multiplies these by the weights'
  // zero points and minimums, so that it need not subtract those from each weight.
  int32_t negated_sums[3];
  // For each 16 values, -32 times the sum of their even pairs and of their odd pairs. See simd/avx2.h.
  int16_t centring[2][2];
};

// kStripRows rows of a weight matrix, interleaved as weights/matrices.h describes. `blocks` counts those of one row.
// Pass it by reference. A copy is read in wider words than it was written, which waits for the last strip to finish.
struct Strip {
  const std::byte* data;
  const std::byte* upcoming;  // what the caller reads next; only ever prefetched
  int blocks;
};

struct FormatKernels {
  void (*matmul)(const Strip& strip, const std::byte* const* activations, int tokens, float* out);
  void (*dequantise_row)(const std::byte* strip, int row, int columns, float* out);
};

// One token of a group that a compressor pools. Without gates, all the tokens weigh the same.
struct PooledToken {
  const Half* values;
  const Half* gates = nullptr;
  const float* bias = nullptr;  // added to the gates
};

struct WeightedRow {
  const float* values;
  float weight;
};

enum class Function { kIdentity, kSigmoid, kSilu, kTanh, kExp };

// A gated delta net's recurrent state is a [key_size][value_size] matrix for each value head. It is updated in tiles of
// this many columns.
constexpr int kStateColumns = 32;

// The most rows of a state that may each have a decay of their own.
constexpr int kMaxChannelDecays = 1024;

struct DeltaGates {
  float decay;  // multiplies the state before the token's update
  float beta;   // the update's step size, after the sigmoid
};

// The inputs and outputs of consecutive tokens, for one tile of one head's state.
struct DeltaTokens {
  int count;
  int key_size;
  int columns;                  // at most kStateColumns
  const float *queries, *keys;  // [count][key_size]
  const DeltaGates* gates;
  const float* values;
  size_t value_stride;
  float* out;
  size_t out_stride;
  // Kimi delta attention (KDA) has a decay for each row of the state, [count][key_size], in place of the gates'.
  const float* channel_decays = nullptr;
};

// A clamped SwiGLU: g * sigmoid(sharpness * g) * (u + up_offset), where g is at most the limit and u is within plus or
// minus the limit. gpt-oss's authors call the sharpness alpha.
struct Clamp {
  float limit;
  float sharpness;
  float up_offset = 1;
};

// The most tokens in one matmul call: enough to pay for unpacking the strip, and few enough to stay in cache.
constexpr int kTokenBlock = 64;

struct Kernels {
  std::string_view name;
  int panel_rows;
  std::array<FormatKernels, kFormatCount> formats;
  void (*quantise)(const float* x, int groups, ActivationGroup* out);
  void (*swiglu)(float* gate, const float* up, int count);  // in place; count is a multiple of kStripRows
  void (*geglu)(float* gate, const float* up, int count);   // with GELU's tanh approximation
  void (*clamped_swiglu)(float* gate, const float* up, int count, Clamp clamp);
  // x * sigmoid(gates), or x * silu(gates)
  void (*gate)(const float* x, const float* gates, bool is_silu, int count, float* out);
  // outer * function(inner * x)
  void (*activate)(const float* x, Function function, float inner, float outer, int count, float* out);
  void (*rms_norm)(const float* x, const float* weight, int count, float epsilon, float* out);
  // out = x * x_scale + y * y_scale
  void (*axpby)(const float* x, float x_scale, const float* y, float y_scale, int count, float* out);
  void (*weighted_sum)(const WeightedRow* terms, int count, int size, float* out);
  float (*dot)(const float* x, const float* y, int count);
  void (*to_half)(const float* x, int count, Half* out);  // saturates instead of overflowing
  // Rounds `count` floats to codes of at most `largest`, with a norm of at most kLargestNorm. Returns their scale.
  uint16_t (*to_int16)(const float* x, int count, int largest, int16_t* codes);
  void (*transpose_page)(const Half* keys, int value_size, Half* values);
  // These make one page of a Segment from kPageSize rows, of 16-bit units, of 32-bit units, or of values' codes.
  void (*transpose_keys)(const void* const* rows, int units, void* keys);
  void (*transpose_pairs)(const void* const* rows, int units, void* keys);
  void (*interleave_values)(const void* const* rows, const KvFormat& format, void* values);
  // From one query to the next, neither `begin` nor `end` may decrease. The kernel reads only the pages between the
  // first `begin` and the last `end`.
  void (*attend)(const Segment& segment, PartialAttention* queries, int count);
  // Only the first step of `attend`, Q K^T, on float16 keys. `scores` is [count][kSegmentSize].
  void (*score)(const Segment& segment, const PartialAttention* queries, int count, float* scores);
  // Adds up the ReLU of that many rows of `score`'s result, each times its weight, or times one if `weights` is null.
  // `out` has room for kSegmentSize, and past `count` it may be given anything.
  void (*sum_relu)(const float* scores, const float* weights, int heads, int count, float* out);
  // Weighs each channel of the tokens' values by a softmax over their gates.
  void (*pool)(const PooledToken* tokens, int count, int size, float* out);
  // The silu of the sum of inputs[tap] * weights[tap], which are [taps][count].
  void (*convolve)(const float* const* inputs, const float* weights, int taps, int count, float* out);
  // `before` and `after` are the state's tile, [key_size][columns], and may be the same memory.
  void (*delta_rule)(const DeltaTokens& tokens, const float* before, float* after);
  uint32_t (*stream_read)(const std::byte* data, size_t bytes);  // only for measuring memory bandwidth
};

extern const Kernels portable_kernels;

// Those that this CPU can run, best first.
std::vector<const Kernels*> supported_kernels();
const Kernels& find_kernels(std::string_view name);

}  // namespace kt
