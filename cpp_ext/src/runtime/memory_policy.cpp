#include "runtime/memory_policy.h"

#include <linux/mempolicy.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <string>
#include <system_error>

#include "runtime/memory.h"

namespace kt {
namespace {

constexpr int kMaxNodes = 1024;
constexpr unsigned long kMaskBits = kMaxNodes + 1;  // the kernel ignores the last bit of the size that it is told

using NodeMask = std::array<uint64_t, kMaxNodes / 64>;

NodeMask mask_of(std::span<const int> nodes) {
  NodeMask mask{};
  for (const unsigned node : nodes) mask.at(node / 64) |= uint64_t{1} << node % 64;
  return mask;
}

bool set_policy(std::span<std::byte> pages, long mode, int node) {
  return syscall(SYS_mbind, pages.data(), pages.size(), mode, mask_of({&node, 1}).data(), kMaskBits, 0L) == 0;
}

}  // namespace

void interleave_memory(std::span<const int> nodes) {
  if (syscall(SYS_set_mempolicy, long{MPOL_INTERLEAVE}, mask_of(nodes).data(), kMaskBits) != 0) {
    throw std::system_error(errno, std::generic_category(), "set_mempolicy");
  }
}

std::vector<int> nodes_of_pages(const std::vector<int>& thread_nodes, size_t bytes, size_t first_page) {
  std::vector<int> nodes;
  for (size_t page = first_page; page < bytes; page += kHugePage) {
    // A page whose middle is past the end holds mostly the start of the next matrix, so the count goes round again.
    nodes.push_back(thread_nodes.at((page + kHugePage / 2) % bytes * thread_nodes.size() / bytes));
  }
  return nodes;
}

void NodeBinder::set_nodes(std::vector<int> thread_nodes) {
  const std::shared_ptr<std::byte> trial = map_huge_pages(kHugePage);
  for (const int node : thread_nodes) {
    if (set_policy({trial.get(), kHugePage}, MPOL_BIND, node)) continue;
    const int error = errno;
    throw std::system_error(error, std::generic_category(), "mbind to node " + std::to_string(node));
  }
  thread_nodes_ = std::move(thread_nodes);
}

void NodeBinder::bind(const std::shared_ptr<std::byte>& allocation, size_t bytes) {
  if (thread_nodes_.empty()) return;
  const size_t first_page = -reinterpret_cast<uintptr_t>(allocation.get()) % kHugePage;
  const std::vector<int> nodes = nodes_of_pages(thread_nodes_, bytes, first_page);
  for (size_t begin = 0, end = 0; begin < nodes.size(); begin = end) {
    const int node = nodes[begin];
    while (end < nodes.size() && nodes[end] == node) ++end;
    const std::span pages(allocation.get() + first_page + begin * kHugePage, (end - begin) * kHugePage);
    ranges_.push_back({allocation, pages, node});
    // The kernel took the trial, so it refuses only at its limit on mappings. First touch then places these pages.
    set_policy(pages, std::ranges::count(relaxed_nodes_, node) ? MPOL_PREFERRED : MPOL_BIND, node);
  }
}

void NodeBinder::relax(int node) {
  relaxed_nodes_.push_back(node);
  for (const Range& range : ranges_) {
    const std::shared_ptr<std::byte> still_mapped = range.allocation.lock();
    if (still_mapped && range.node == node) set_policy(range.pages, MPOL_PREFERRED, node);
  }
}

}  // namespace kt
