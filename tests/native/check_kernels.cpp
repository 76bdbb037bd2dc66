// Compares every set of kernels that can run here with the portable one, and with itself on other chunks. The
// arguments name sets that must be among them.
#include <algorithm>
#include <iostream>
#include <numeric>
#include <random>

#include "ops/kv_cache.h"
#include "ops/kv_rounding.h"
#include "self_check.h"
#include "weights/grids.h"
#include "weights/matrices.h"

namespace kt {
extern const Kernels emulated_avx_vnni_kernels, emulated_avx512bw_kernels, emulated_avx512_kernels,
    emulated_amx_kernels;
}

using namespace kt;

namespace {

// The real grids come from Python. Any levels that a format has will do for a comparison.
void invent_grids() {
  std::mt19937 random(2);
  for (int format = 0; format < kFormatCount; ++format) {
    const bool has_four_weights = kFormats[format].name.starts_with("IQ3");
    std::vector<uint16_t> entries(kMaxGridSize);
    for (uint16_t& entry : entries) {
      for (int bit = 0; bit < 16; bit += has_four_weights ? 4 : 2)
        entry |= random() % (has_four_weights ? 8 : 3) << bit;
    }
    if (kFormats[format].has_grid()) set_grid(format, entries);
  }
}

std::vector<float> random_floats(int count) {
  std::mt19937 random(count);
  std::vector<float> values(count);
  for (float& value : values) value = std::uniform_real_distribution<float>(-0.5f, 0.5f)(random);
  return values;
}

// The outputs and the state after 12 tokens, given `chunk` at a time.
std::vector<float> delta_rule_in_chunks(const Kernels& kernels, int columns, int chunk) {
  constexpr int kTokens = 12, kKeySize = 21;
  const std::vector<float> x = random_floats(kTokens * (kKeySize + kStateColumns));
  const std::vector<DeltaGates> gates(kTokens, {0.9f, 0.3f});
  std::vector<float> results = random_floats((kTokens + kKeySize) * columns);
  float* state = &results[kTokens * columns];
  for (int first = 0; first < kTokens; first += chunk) {
    kernels.delta_rule({chunk, kKeySize, columns, &x[first * kKeySize + 7], &x[first * kKeySize], &gates[first],
                        &x[first * columns], size_t(columns), &results[first * columns], size_t(columns)},
                       state, state);
  }
  return results;
}

// The same for 12 queries with a window. Pages that a chunk may not read are null.
std::vector<float> window_in_chunks(const Kernels& kernels, KvType type, int window, int chunk) {
  constexpr int kQueries = 12, kSize = 80, kFirstEnd = 188;
  const std::vector<float> x = random_floats(kSegmentSize * kSize);
  const KvCache cache(0, kSegmentPages, 1, {type, kSize, kSize, false}, window);
  std::vector<int32_t> pages(kSegmentPages);
  std::iota(pages.begin(), pages.end(), 0);
  for (int position = 0; position < kSegmentSize; ++position) {
    cache.store(kernels, position / kPageSize, position % kPageSize, 0, &x[position * kSize], &x[position]);
  }
  std::vector<float> results(kQueries * kSize);
  int16_t rounded[kQueries][kMaxRowUnits];
  PartialAttention queries[kQueries];
  for (int query = 0; query < kQueries; ++query) {
    const int end = kFirstEnd + query;
    queries[query] = {.query = &x[query], .begin = end - window, .end = end, .sums = &results[query * kSize]};
    round_query(kernels, cache, &x[query], rounded[query]);
    if (cache.is_integer()) queries[query].query = rounded[query];
  }
  for (int first = 0; first < kQueries; first += chunk) {
    Segment segment = cache.gather(kernels, pages, queries[first].begin / kPageSize,
                                   ceil_div(queries[first + chunk - 1].end, kPageSize), 0);
    segment.scale = 1;
    kernels.attend(segment, queries + first, chunk);
  }
  for (const PartialAttention& query : queries) results.insert(results.end(), {query.max_score, query.sum_exp});
  return results;
}

std::optional<std::string> find_fault(const Kernels& kernels) {
  for (int chunk : {4, 12}) {
    for (int columns : {19, kStateColumns}) {
      if (delta_rule_in_chunks(kernels, columns, chunk) != delta_rule_in_chunks(kernels, columns, 1))
        return "chunks change the delta rule";
    }
    for (int window : {2, 128}) {
      for (KvType type : {KvType::kFloat16, KvType::kInt8, KvType::kInt16}) {
        if (window_in_chunks(kernels, type, window, chunk) != window_in_chunks(kernels, type, window, 1))
          return "chunks change a window";
      }
    }
  }
  return find_disagreement(kernels);
}

// The last rows and columns of planes that have no spare byte, so that a sanitiser sees any read beyond them. Resident
// or not, they must decode as their joined rows do.
bool planes_agree(const Kernels& kernels, std::string_view name, int bits, Planes::Tile tile, int scale_bytes) {
  constexpr int kRows = 71, kColumns = 384;
  static constexpr Planes::Part kPart{2, 2, 35, 128, 256};
  const int format = format_index(name), code_width = kColumns * bits / 8;
  const int scale_rows = ceil_div(kRows, tile.rows), scale_width = ceil_div(kColumns, tile.columns) * scale_bytes;
  std::mt19937 random(3);
  std::vector<uint8_t> codes(kRows * code_width), scales(scale_rows * scale_width);
  for (uint8_t& code : codes) code = random();
  for (uint8_t& scale : scales) scale = 0x30 + random() % 16;  // finite in every type
  const Planes planes(format, kPart, {{codes.data(), size_t(code_width), code_width}, kRows},
                      Planes::Plane{{scales.data(), size_t(scale_width), scale_width}, scale_rows}, tile, 0.3f);
  std::vector<std::byte> joined(kPart.rows * planes.row_bytes());
  for (int row = 0; row < kPart.rows; ++row) planes.join_row(row, &joined[row * planes.row_bytes()]);

  Device device(1, kernels);
  const auto decode = [&](const auto& source, bool resident) {
    Matrices matrices(device, format, 1, kPart.rows, kPart.columns, resident);
    matrices.load(device, 0, source);
    std::vector<float> weights(kPart.rows * kPart.columns);
    for (int row = 0; row < kPart.rows; ++row) matrices.dequantise_row(row, &weights[row * kPart.columns]);
    return weights;
  };
  const std::vector<float> expected = decode(FileRows{joined.data(), planes.row_bytes()}, true);
  return decode(planes, true) == expected && decode(planes, false) == expected;
}

bool all_planes_agree(const Kernels& kernels) {
  return planes_agree(kernels, "MXFP4", 4, {1, 32}, 1) && planes_agree(kernels, "NVFP4", 4, {1, 16}, 1) &&
         planes_agree(kernels, "INT4", 4, {1, 128}, 2) && planes_agree(kernels, "MXFP8", 8, {1, 32}, 1) &&
         planes_agree(kernels, "F8_128", 8, {48, 256}, 4) && planes_agree(kernels, "F8_32", 8, {32, 96}, 4) &&
         planes_agree(kernels, "F32", 8, {5, 50}, 4);
}

bool notices_a_wrong_kernel() {
  Kernels broken = portable_kernels;
  broken.formats[format_index("Q4_K")].matmul = [](const Strip& strip, const std::byte* const* x, int tokens,
                                                   float* out) {
    portable_kernels.formats[format_index("Q4_K")].matmul(strip, x, tokens, out);
    if (tokens == kTokenBlock) out[tokens * kStripRows - 1] *= 1.05f;
  };
  return find_disagreement(broken) == "the Q4_K product";
}

bool notices_a_wrong_delta_rule() {
  Kernels broken = portable_kernels;
  broken.delta_rule = [](const DeltaTokens& tokens, const float* before, float* after) {
    portable_kernels.delta_rule(tokens, before, after);
    after[tokens.key_size * tokens.columns - 1] += 0.001f;
  };
  return find_disagreement(broken) == "the delta net";
}

}  // namespace

int main(int argument_count, char** arguments) {
  invent_grids();
  std::vector<const Kernels*> sets = supported_kernels();
#ifdef KT_EMULATE
  sets.insert(sets.end(), {&emulated_avx_vnni_kernels, &emulated_avx512bw_kernels, &emulated_avx512_kernels,
                           &emulated_amx_kernels});
#endif
  int failures = 0;
  const auto report = [&](std::string_view name, const std::optional<std::string>& fault) {
    std::cout << name << ": " << (fault ? "FAILED: " + *fault : "ok") << std::endl;
    failures += fault.has_value();
  };
  for (const Kernels* kernels : sets) report(kernels->name, find_fault(*kernels));
  for (const Kernels* kernels : sets) {
    if (!all_planes_agree(*kernels)) report(kernels->name, "planes decode differently from their joined rows");
  }
  for (int index = 1; index < argument_count; ++index) {
    if (!std::ranges::count(sets, std::string_view(arguments[index]), &Kernels::name))
      report(arguments[index], "absent");
  }
  if (!notices_a_wrong_kernel() || !notices_a_wrong_delta_rule()) report("self-check", "missed a wrong kernel");
  return failures != 0;
}
