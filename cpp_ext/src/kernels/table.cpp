// Compiled once for each instruction set. KT_ISA is its name and namespace, KT_ISA_HEADER its primitives.
#include KT_ISA_HEADER
// The rest is written in terms of those primitives.
#include "kernels/attend.h"
#include "kernels/attend_integer.h"
#include "kernels/delta_rule.h"
#include "kernels/elementwise.h"
#include "kernels/formats/floats.h"
#include "kernels/formats/grids.h"
#include "kernels/formats/small_blocks.h"
#include "kernels/formats/super_blocks.h"
#include "kernels/matmul.h"
#include "kernels/sparse.h"
#ifdef KT_MATMUL
#include KT_MATMUL_HEADER
#else
#define KT_MATMUL Matmul
#endif

namespace kt {
namespace {

using namespace KT_ISA;

template <class... Unpackers>
constexpr std::array<FormatKernels, kFormatCount> tabulate() {
  static_assert(sizeof...(Unpackers) == kFormatCount);
  std::array<FormatKernels, kFormatCount> table{};
  ((table[Block<Unpackers>::kIndex] = {KT_MATMUL<Unpackers>::matmul, Matmul<Unpackers>::dequantise_row}), ...);
  return table;
}

void attend(const Segment& segment, PartialAttention* queries, int count) {
  switch (segment.format.type) {
    case KvType::kFloat16:
      return attend_float16(segment, queries, count);
    case KvType::kInt8:
      return IntegerAttention<int8_t>::attend(segment, queries, count);
    case KvType::kInt16:
      return IntegerAttention<int16_t>::attend(segment, queries, count);
  }
}

}  // namespace

extern constinit const Kernels KT_ISA_TABLE{
    .name = KT_ISA_NAME,
    .panel_rows = kPanelRows,
    .formats = tabulate<Float32, Float16, BFloat16, Float8<32>, Float8<128>, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, IQ4_NL,
                        MXFP4, Q2_K, Q3_K, AffineK<4>, AffineK<5>, Q6_K, IQ4_XS, IQ1_S, IQ1_M, IQ2_XXS, IQ2_XS, IQ2_S,
                        IQ3_XXS, IQ3_S, MXFP8, NVFP4, INT4, Q1_0, Q2_0>(),
    .quantise = quantise,
    .swiglu = swiglu,
    .geglu = geglu,
    .clamped_swiglu = clamped_swiglu,
    .gate = gate,
    .activate = activate,
    .rms_norm = rms_norm,
    .axpby = axpby,
    .weighted_sum = weighted_sum,
    .dot = dot_floats,
    .to_half = to_halves,
    .to_int16 = to_int16,
    .transpose_page = transpose_page,
    .transpose_keys = transpose_keys,
    .transpose_pairs = transpose_pairs,
    .interleave_values = interleave_values,
    .attend = attend,
    .score = score,
    .sum_relu = sum_relu,
    .pool = pool,
    .convolve = convolve,
    .delta_rule = delta_rule,
    .stream_read = stream_read,
};

}  // namespace kt
