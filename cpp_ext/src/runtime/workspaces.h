#pragma once

#include <functional>
#include <map>
#include <numeric>
#include <string>
#include <vector>

#include "runtime/memory.h"

namespace kt {

// Owns the memory that passes from one stage of an operation to the next. It never moves, so a recording may name it.
// All layers get the same memory for the same role and shape, which keeps it small and in the CPU's caches.
class Workspaces {
 public:
  // The shape's product is the size in bytes.
  std::byte* get(const std::string& role, const std::vector<size_t>& shape) {
    std::shared_ptr<std::byte>& memory = memory_[{role, shape}];
    if (!memory) memory = map_huge_pages(std::reduce(shape.begin(), shape.end(), size_t{1}, std::multiplies()));
    return memory.get();
  }

 private:
  std::map<std::pair<std::string, std::vector<size_t>>, std::shared_ptr<std::byte>> memory_;
};

}  // namespace kt
