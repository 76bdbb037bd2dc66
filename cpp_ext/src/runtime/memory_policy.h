// Which NUMA node a page comes from. These call the kernel directly, so that we need no libnuma.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <vector>

namespace kt {

// From now on, the pages that this thread and the threads that it starts touch first go to these nodes in turn.
// Throws std::system_error if the kernel refuses.
void interleave_memory(std::span<const int> nodes);

// Threads share a matrix evenly and in order. For each huge page that starts within it, the first at this offset, this
// gives the node of the thread that reads the page's middle.
std::vector<int> nodes_of_pages(const std::vector<int>& thread_nodes, size_t bytes, size_t first_page);

// Binds each part of a matrix to the node of the thread that starts on it in a loop. A bound page evicts the node's
// page cache, where an unbound one would go to another node. It remembers what it has bound, so that it can relax it.
class NodeBinder {
 public:
  // The node of each of the pool's threads. Throws std::system_error, and changes nothing, if the kernel refuses one.
  void set_nodes(std::vector<int> thread_nodes);

  // The unit is the huge page, so this takes those that start within the allocation. They must be mapped and untouched.
  void bind(const std::shared_ptr<std::byte>& allocation, size_t bytes);

  // Touching a page that is bound to a full node calls the OOM killer. This makes the node a preference instead, for
  // earlier allocations and later ones. Pages that have been touched stay where they are.
  void relax(int node);

 private:
  struct Range {
    std::weak_ptr<std::byte> allocation;
    std::span<std::byte> pages;
    int node;
  };

  std::vector<int> thread_nodes_;
  std::vector<int> relaxed_nodes_;
  std::vector<Range> ranges_;
};

}  // namespace kt
