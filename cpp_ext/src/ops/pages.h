#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include "ops/batch.h"

namespace kt {

// One cache of one layer, in equal numbered parts: pages of keys and values, or slots of recurrent state.
// It owns their memory, which a page takes only once it is written. The caller decides which request has which page.
class LayerPages {
 public:
  const int group;  // which of a chunk's tables numbers its pages

  std::span<const int32_t> table(const Chunk& chunk) const { return chunk.tables[group]; }
  int pages() const { return pages_; }
  size_t page_bytes() const { return page_bytes_; }
  std::byte* page(int page_id) const { return data_.get() + page_id * page_bytes_; }

 protected:
  explicit LayerPages(int group) : group(group) {}
  void allocate(int pages, size_t page_bytes);

 private:
  int pages_ = 0;
  size_t page_bytes_ = 0;
  std::shared_ptr<std::byte> data_;
};

// Copies a page of several layers to or from one buffer, for the cache tiers. It changes nothing of its own, so any
// thread may use it on pages that no step is using.
class Pages {
 public:
  explicit Pages(std::vector<std::shared_ptr<LayerPages>> layers) : layers_(std::move(layers)) {}

  size_t page_bytes() const;
  void read(int page, std::span<std::byte> out) const;
  void write(int page, std::span<const std::byte> source) const;

 private:
  void check(int page, size_t bytes) const;

  std::vector<std::shared_ptr<LayerPages>> layers_;
};

}  // namespace kt
