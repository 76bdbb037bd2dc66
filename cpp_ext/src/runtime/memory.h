// Memory in huge pages: a decode step walks through more weights than the TLB can map in small ones.
#pragma once

#include <cstddef>
#include <memory>

#include "runtime/memory_policy.h"

namespace kt {

inline constexpr size_t kHugePage = size_t{2} << 20;

// Zeroed, and committed only as it is touched.
std::shared_ptr<std::byte> map_huge_pages(size_t bytes);

// A copy for another device to read. On x86 it bypasses the caches, which saves reading each line before it is written.
// Other threads may see its bytes late, unless this thread calls the fence before it tells them.
void copy_uncached(std::byte* to, const std::byte* from, size_t bytes);
void fence_uncached_copies();

// Packs allocations end to end, so that small tensors share huge pages instead of wasting one each. It holds only the
// mapping that it is filling, and a mapping is freed with the last allocation in it.
class Arena {
 public:
  std::shared_ptr<std::byte> allocate(size_t bytes);

  NodeBinder binder;  // of every allocation

 private:
  std::shared_ptr<std::byte> take(size_t bytes);

  std::shared_ptr<std::byte> chunk_;
  size_t used_ = 0;
  size_t capacity_ = 0;
};

// Owns one buffer of working space that only grows. Growing discards the contents and invalidates earlier pointers.
class Scratch {
 public:
  template <class T>
  T* reserve(size_t count) {
    if (count * sizeof(T) > capacity_) grow(count * sizeof(T));
    return reinterpret_cast<T*>(data_.get());
  }

 private:
  void grow(size_t bytes);

  std::shared_ptr<std::byte> data_;
  size_t capacity_ = 0;
};

}  // namespace kt
