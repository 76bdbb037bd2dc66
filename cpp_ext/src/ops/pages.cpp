#include "ops/pages.h"

#include <cstring>
#include <stdexcept>

#include "runtime/memory.h"

namespace kt {

void LayerPages::allocate(int pages, size_t page_bytes) {
  if (pages < 1) throw std::invalid_argument("a cache cannot be empty");
  pages_ = pages;
  page_bytes_ = page_bytes;
  data_ = map_huge_pages(pages * page_bytes);
}

size_t Pages::page_bytes() const {
  size_t total = 0;
  for (const auto& layer : layers_) total += layer->page_bytes();
  return total;
}

void Pages::check(int page, size_t bytes) const {
  if (bytes != page_bytes()) throw std::invalid_argument("the buffer is not the size of a page");
  for (const auto& layer : layers_) {
    if (page < 0 || page >= layer->pages()) throw std::invalid_argument("a page is outside the cache");
  }
}

void Pages::read(int page, std::span<std::byte> out) const {
  check(page, out.size());
  for (const auto& layer : layers_) {
    std::memcpy(out.data(), layer->page(page), layer->page_bytes());
    out = out.subspan(layer->page_bytes());
  }
}

void Pages::write(int page, std::span<const std::byte> source) const {
  check(page, source.size());
  for (const auto& layer : layers_) {
    std::memcpy(layer->page(page), source.data(), layer->page_bytes());
    source = source.subspan(layer->page_bytes());
  }
}

}  // namespace kt
