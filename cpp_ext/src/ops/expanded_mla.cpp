#include "ops/expanded_mla.h"

#include <array>
#include <numeric>
#include <optional>

#include "ops/activations.h"
#include "ops/split_attention.h"

namespace kt {
namespace {

constexpr auto kPagesInOrder = [] {
  std::array<int32_t, kSegmentPages> pages;
  std::iota(pages.begin(), pages.end(), 0);
  return pages;
}();

// Reads one chunk's context. It owns the RoPE part of each position, and has the latents, as a matmul reads them, in
// the device's scratch. All the chunk's queries are one block, so that a head's segment is expanded only once.
class ExpandingReader final : public KvReader {
 public:
  ExpandingReader(Device& device, const KvCache& cache, const LatentExpansion& weights, const Chunk& chunk)
      : KvReader(KvLayout{format_of(cache, weights), weights.keys->count(), /*tokens_share_keys=*/true, chunk.count}),
        kernels_(device.kernels),
        weights_(weights),
        start_(chunk.start),
        rope_size_(cache.key_size - cache.value_size),
        latents_(kernels_, device.inputs,
                 Activations::Kinds().add(weights.keys->format()).add(weights.values->format()),
                 chunk.start + chunk.count, cache.value_size),
        ropes_(size_t(chunk.start + chunk.count) * rope_size_) {
    for_each_row(device, chunk.start + chunk.count, [&](int position) {
      float key[kMaxHeadSize];
      cache.read_key(cache.table(chunk)[position / kPageSize], position % kPageSize, 0, key);
      latents_.set(position, 0, key, cache.value_size);
      std::copy_n(key + cache.value_size, rope_size_, ropes_.data() + size_t(position) * rope_size_);
    });
  }

  Range range(int row, int) const override { return {0, start_ + row + 1}; }

  Segment gather(int, int head, int start, Range within) const override {
    thread_local std::optional<KvCache> expanded;
    thread_local Scratch scratch;
    if (!expanded || expanded->key_size != key_size || expanded->value_size != value_size) {
      expanded.emplace(0, kSegmentPages, 1, *this, 0);
    }
    const int width = key_size + value_size;
    const Rows keys{scratch.reserve<float>(kTokenBlock * width), size_t(width), key_size};
    const Rows values{keys.data + key_size, keys.stride, value_size};
    for (int first = 0; first < within.end; first += kTokenBlock) {
      const int count = std::min(kTokenBlock, within.end - first);
      expand(*weights_.keys, head, start + first, count, keys);
      expand(*weights_.values, head, start + first, count, values);
      for (int row = 0, offset = first; row < count; ++row, ++offset) {
        std::copy_n(ropes_.data() + size_t(start + offset) * rope_size_, rope_size_, keys[row] + key_size - rope_size_);
        expanded->store(kernels_, offset / kPageSize, offset % kPageSize, 0, keys[row], values[row]);
      }
    }
    return expanded->gather(kernels_, kPagesInOrder, 0, ceil_div(within.end, kPageSize), 0);
  }

 private:
  static KvFormat format_of(const KvCache& cache, const LatentExpansion& weights) {
    return {KvType::kInt16, weights.keys->rows() + cache.key_size - cache.value_size, weights.values->rows(), false};
  }

  void expand(const Matrices& weights, int head, int first_position, int count, Rows out) const {
    const std::byte* inputs[kTokenBlock];
    for (int row = 0; row < count; ++row) inputs[row] = latents_.get(first_position + row, weights.format());
    for (int strip = 0; strip < weights.strips(); ++strip) {
      alignas(kCacheLine) float outputs[kTokenBlock * kStripRows];
      weights.matmul(head, strip, inputs, count, outputs, nullptr);
      const int columns = std::min(kStripRows, weights.rows() - strip * kStripRows);
      for (int row = 0; row < count; ++row) {
        std::copy_n(outputs + row * kStripRows, columns, out[row] + strip * kStripRows);
      }
    }
  }

  const Kernels& kernels_;
  const LatentExpansion& weights_;
  const int start_, rope_size_;
  const Activations latents_;
  std::vector<float> ropes_;
};

}  // namespace

void expanded_mla(Device& device, const KvCache& cache, const LatentExpansion& weights, const Batch& batch,
                  int longest_absorbed, Rows queries, float scale, Rows out) {
  for (const Chunk& chunk : batch.chunks) {
    if (chunk.count <= longest_absorbed) continue;
    Batch alone;
    alone.append(std::span(batch.tokens).subspan(chunk.first_row, chunk.count), {.start = chunk.start});
    const auto own = [&](Rows rows) { return Rows{rows[chunk.first_row], rows.stride, rows.width}; };
    split_attention(device, ExpandingReader(device, cache, weights, chunk), alone, own(queries), scale, {}, own(out));
  }
}

}  // namespace kt
