#include "self_check.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>
#include <span>

#include "ops/kv_cache.h"
#include "ops/kv_rounding.h"
#include "weights/matrices.h"

namespace kt {
namespace {

using Floats = std::vector<float>;

constexpr int kColumns = 256;
constexpr float kRounding = 1e-5f;

float peak(std::span<const float> values) {
  float largest = 0;
  for (float value : values) largest = std::isnan(value) ? INFINITY : std::max(largest, std::abs(value));
  return largest;
}

bool agree(const Floats& ours, const Floats& theirs, float tolerance) {
  return std::ranges::equal(ours, theirs, [&](float a, float b) { return std::abs(a - b) <= tolerance; });
}

// Owns a one-thread device for the kernels under test, one for the portable kernels, and a seeded random generator.
class Comparison {
 public:
  explicit Comparison(const Kernels& kernels) : tested_(1, kernels), portable_(1, portable_kernels) {}

  bool matmuls_agree(int format) {
    const std::vector<std::byte> bytes = random_weights(format);
    const Matrices ours = load(tested_, format, bytes), theirs = load(portable_, format, bytes);
    const Floats x = random_floats(kTokenBlock * kColumns);
    std::vector<ActivationGroup> groups(x.size() / kGroupSize);
    portable_kernels.quantise(x.data(), groups.size(), groups.data());
    const std::byte* inputs[kTokenBlock];
    for (int token = 0; token < kTokenBlock; ++token) {
      const void* quantised = &groups[token * kColumns / kGroupSize];
      inputs[token] = static_cast<const std::byte*>(kFormats[format].quantised ? quantised : &x[token * kColumns]);
    }

    Floats expected(kTokenBlock * kStripRows), outputs(expected.size()), tolerances;
    theirs.matmul(0, 0, inputs, kTokenBlock, expected.data(), nullptr);
    for (int row = 0; row < kStripRows; ++row) {
      if (dequantise_row(ours, row) != dequantise_row(theirs, row)) return false;
      tolerances.push_back(kRounding * kColumns * peak(dequantise_row(theirs, row)) + 1e-30f);
    }
    for (int tokens : {1, 2, 3, 4, 13, kTokenBlock}) {  // each takes another path
      ours.matmul(0, 0, inputs, tokens, outputs.data(), nullptr);
      for (int index = 0; index < tokens * kStripRows; ++index) {
        if (!(std::abs(outputs[index] - expected[index]) <= tolerances[index % kStripRows])) return false;
      }
    }
    return true;
  }

  // The input is whole numbers whose largest magnitude is 127, so that there is only one right answer.
  bool quantisers_agree() {
    Floats x = random_floats(kColumns);
    for (int index = 0; index < kColumns; ++index) x[index] = index % 31 == 0 ? -127 : std::round(x[index] * 127);
    return results_agree(0, [&](const Kernels& kernels) {
      ActivationGroup groups[kColumns / kGroupSize];
      kernels.quantise(x.data(), std::size(groups), groups);
      Floats fields;
      for (const ActivationGroup& group : groups) {
        fields.insert(fields.end(), group.values, group.values + kGroupSize);
        fields.insert(fields.end(), group.negated_sums, group.negated_sums + 3);
        for (const auto& half : group.centring) fields.insert(fields.end(), half, half + 2);
        fields.push_back(group.scale);
      }
      return fields;
    });
  }

  bool rows_agree() {
    const Floats x = random_floats(kColumns), y = random_floats(kColumns);
    return results_agree(kRounding, [&](const Kernels& kernels) {
      Floats out = x;
      kernels.swiglu(out.data(), y.data(), kColumns);
      kernels.clamped_swiglu(out.data(), x.data(), kColumns, {0.4f, 1.7f});
      for (bool is_silu : {false, true}) kernels.gate(y.data(), out.data(), is_silu, kColumns - 1, out.data());
      kernels.axpby(out.data(), 0.5f, y.data(), 0.25f, kColumns - 3, out.data());
      kernels.rms_norm(out.data(), x.data(), kColumns - 5, 1e-6f, out.data());
      kernels.geglu(out.data(), y.data(), kColumns);
      for (Function function : {Function::kSilu, Function::kTanh, Function::kExp, Function::kSigmoid}) {
        Floats activated(kColumns);
        kernels.activate(x.data(), function, 2, 0.5f, kColumns - 1, activated.data());
        const WeightedRow terms[] = {{out.data(), 1}, {activated.data(), 0.5f}};
        kernels.weighted_sum(terms, 2, kColumns - 2, out.data());
      }
      out.push_back(kernels.dot(x.data(), y.data(), kColumns - 3) / kColumns);
      return out;
    });
  }

  // Through a cache of the type, which the portable kernels fill. Integer weights may round to either side.
  bool attention_agrees(KvType type, bool latent) {
    constexpr int kKeySize = 96, kValueSize = 80, kQueries = 11;
    const KvCache cache(0, kSegmentPages, 1, {type, kKeySize, kValueSize, latent}, 0);
    const Floats keys = random_floats(kSegmentSize * kKeySize), queries = random_floats(kQueries * kKeySize);
    std::vector<int32_t> pages(kSegmentPages);
    std::iota(pages.begin(), pages.end(), 0);
    for (int position = 0; position < kSegmentSize; ++position) {
      const float* key = &keys[position * kKeySize];
      cache.store(portable_kernels, position / kPageSize, position % kPageSize, 0, key, key + 1);
    }
    int16_t rounded[kQueries][kMaxRowUnits];
    for (int query = 0; query < kQueries; ++query) {
      round_query(portable_kernels, cache, &queries[query * kKeySize], rounded[query]);
    }
    return results_agree(kRounding * kSegmentSize, [&](const Kernels& kernels) {
      Floats out(kQueries * kValueSize);
      PartialAttention partials[kQueries];
      for (int query = 0; query < kQueries; ++query) {
        const int end = 1 + 25 * query;
        partials[query] = {.query = &queries[query * kKeySize],
                           .begin = std::max(0, end - 140),
                           .end = end,
                           .sums = &out[query * kValueSize]};
        if (cache.is_integer()) partials[query].query = rounded[query];
      }
      Segment segment = cache.gather(kernels, pages, 0, kSegmentPages, 0);
      segment.scale = 0.3f;
      kernels.attend(segment, partials, kQueries);
      for (const PartialAttention& partial : partials) out.insert(out.end(), {partial.max_score, partial.sum_exp});
      return out;
    });
  }

  bool sparse_kernels_agree() {
    constexpr int kSize = 43, kHeads = 7;
    const Floats x = random_floats(kPageSize * kSize), queries = random_floats(kHeads * kSize);
    std::vector<Half> halves(x.size());
    portable_kernels.to_half(x.data(), x.size(), halves.data());
    const void* rows[kPageSize];
    PooledToken pooled[kPageSize];
    for (int row = 0; row < kPageSize; ++row) {
      rows[row] = &halves[row * kSize];
      pooled[row] = {&halves[row * kSize], &halves[row / 2 * kSize], &x[row]};
    }
    PartialAttention heads[kHeads];
    for (int head = 0; head < kHeads; ++head) heads[head] = {&queries[head * kSize], 0, kPageSize};
    return results_agree(kRounding * kSize, [&](const Kernels& kernels) {
      std::vector<Half> keys(x.size());
      kernels.transpose_keys(rows, kSize, keys.data());
      Floats dots(kHeads * kSegmentSize), out(kSegmentSize);
      kernels.score({.format = {KvType::kFloat16, kSize}, .keys = {keys.data()}, .scale = 1}, heads, kHeads,
                    dots.data());
      kernels.sum_relu(dots.data(), x.data(), kHeads, kPageSize, out.data());
      out.resize(kPageSize + kSize);
      kernels.pool(pooled, kPageSize, kSize, &out[kPageSize]);
      return out;
    });
  }

  bool delta_nets_agree() {
    constexpr int kKeySize = 21, kTokens = 3, kTaps = 4;
    const Floats queries = random_floats(kTokens * kKeySize), keys = random_floats(kTokens * kKeySize);
    const Floats x = random_floats(kColumns), weights = random_floats(kTaps * kColumns);
    const Floats before = random_floats(kKeySize * kStateColumns);
    const DeltaGates gates[kTokens] = {{0.9f, 0.1f}, {0.5f, 0.2f}, {1, 0.15f}};
    return results_agree(kRounding * kKeySize, [&](const Kernels& kernels) {
      const float* taps[kTaps] = {&x[0], &x[1], &x[2], &x[3]};
      Floats values(kColumns - kTaps - 1), results;
      kernels.convolve(taps, weights.data(), kTaps, values.size(), values.data());
      for (auto [columns, decays] :
           {std::pair<int, const float*>{kStateColumns, nullptr}, {19, nullptr}, {kStateColumns, x.data()}}) {
        Floats after(before.size()), out(kTokens * kStateColumns);
        kernels.delta_rule({kTokens, kKeySize, columns, queries.data(), keys.data(), gates, values.data(),
                            kStateColumns, out.data(), kStateColumns, decays},
                           before.data(), after.data());
        for (const Floats& part : {values, after, out}) results.insert(results.end(), part.begin(), part.end());
      }
      return results;
    });
  }

  // A code may round to either side.
  bool kv_codes_agree() {
    constexpr int kSize = 46, kPage = kPageSize * 48;
    const Floats x = random_floats(kPageSize * kSize);
    return results_agree(1, [&](const Kernels& kernels) {
      std::vector<int16_t> codes(x.size()), pages(2 * kPage);
      const void* rows[kPageSize];
      for (int row = 0; row < kPageSize; ++row) {
        rows[row] = &codes[row * kSize];
        pages.push_back(kernels.to_int16(&x[row * kSize], kSize, kLargestValueCode, &codes[row * kSize]));
      }
      kernels.transpose_pairs(rows, kSize / 2, &pages[0]);
      kernels.interleave_values(rows, {KvType::kInt16, kSize, kSize}, &pages[kPage]);
      return Floats(pages.begin(), pages.end());
    });
  }

 private:
  template <class Compute>
  bool results_agree(float tolerance, const Compute& compute) const {
    return agree(compute(tested_.kernels), compute(portable_kernels), tolerance);
  }

  Floats random_floats(size_t count) {
    Floats values(count);
    for (float& value : values) value = std::uniform_real_distribution<float>(-1, 1)(random_);
    return values;
  }

  // Random bytes as weights. In a row whose scales came out huge, bit 6 of each byte is cleared, which makes every
  // exponent small.
  std::vector<std::byte> random_weights(int format) {
    const size_t row_bytes = kFormats[format].row_bytes(kColumns);
    std::vector<std::byte> bytes(kStripRows * row_bytes);
    for (std::byte& byte : bytes) byte = std::byte(random_());
    const Matrices untamed = load(portable_, format, bytes);
    for (int row = 0; row < kStripRows; ++row) {
      if (peak(dequantise_row(untamed, row)) < 1e20f) continue;
      for (std::byte& byte : std::span(bytes).subspan(row * row_bytes, row_bytes)) byte &= ~std::byte{0x40};
    }
    return bytes;
  }

  static Matrices load(Device& device, int format, const std::vector<std::byte>& bytes) {
    Matrices matrices(device, format, 1, kStripRows, kColumns, true);
    matrices.load(device, 0, {bytes.data(), matrices.row_bytes()});
    return matrices;
  }

  static Floats dequantise_row(const Matrices& matrices, int row) {
    Floats weights(kColumns);
    matrices.dequantise_row(row, weights.data());
    return weights;
  }

  Device tested_, portable_;
  std::mt19937 random_{1};
};

}  // namespace

std::optional<std::string> find_disagreement(const Kernels& kernels) {
  Comparison comparison(kernels);
  if (!comparison.quantisers_agree()) return "activation quantising";
  if (!comparison.rows_agree()) return "normalising and activation";
  for (KvType type : {KvType::kFloat16, KvType::kInt8, KvType::kInt16}) {
    if (!comparison.attention_agrees(type, false) || !comparison.attention_agrees(type, true)) return "attention";
  }
  if (!comparison.sparse_kernels_agree()) return "sparse attention";
  if (!comparison.delta_nets_agree()) return "the delta net";
  if (!comparison.kv_codes_agree()) return "rounding and gathering a cache's codes";
  for (int format = 0; format < kFormatCount; ++format) {
    if (!comparison.matmuls_agree(format)) return "the " + std::string(kFormats[format].name) + " product";
  }
  return std::nullopt;
}

}  // namespace kt
