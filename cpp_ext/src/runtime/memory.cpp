#include "runtime/memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <new>

#include "runtime/arithmetic.h"

#if defined(__x86_64__)
#include <emmintrin.h>
#endif

namespace kt {
namespace {

constexpr size_t kArenaChunk = size_t{256} << 20;

}  // namespace

std::shared_ptr<std::byte> map_huge_pages(size_t bytes) {
  const size_t mapped = bytes + kHugePage;  // room to align the start
  void* base = mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (base == MAP_FAILED) throw std::bad_alloc();
  if (bytes >= kHugePage) madvise(base, mapped, MADV_HUGEPAGE);  // if refused, small pages work too
  auto* start = reinterpret_cast<std::byte*>(round_up(reinterpret_cast<uintptr_t>(base), uintptr_t{kHugePage}));
  return {start, [base, mapped](std::byte*) { munmap(base, mapped); }};
}

#if defined(__x86_64__)
void copy_uncached(std::byte* to, const std::byte* from, size_t bytes) {
  // Only whole lines go round the caches, because part of a line would cost a read in the memory controller.
  const size_t head = std::min(bytes, -reinterpret_cast<uintptr_t>(to) % kCacheLine);
  const size_t end = bytes - (bytes - head) % kCacheLine;
  std::memcpy(to, from, head);
#pragma GCC unroll 4
  for (size_t at = head; at < end; at += sizeof(__m128i)) {
    _mm_stream_si128(reinterpret_cast<__m128i*>(to + at), _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + at)));
  }
  std::memcpy(to + end, from + end, bytes - end);
}

void fence_uncached_copies() { _mm_sfence(); }
#else
void copy_uncached(std::byte* to, const std::byte* from, size_t bytes) { std::memcpy(to, from, bytes); }

void fence_uncached_copies() {}
#endif

std::shared_ptr<std::byte> Arena::allocate(size_t bytes) {
  std::shared_ptr<std::byte> allocation = take(bytes);
  binder.bind(allocation, bytes);
  return allocation;
}

std::shared_ptr<std::byte> Arena::take(size_t bytes) {
  bytes = round_up(bytes, kCacheLine);
  if (bytes > kArenaChunk / 2) return map_huge_pages(round_up(bytes, kHugePage));
  if (used_ + bytes > capacity_) {
    chunk_ = map_huge_pages(kArenaChunk);
    capacity_ = kArenaChunk;
    used_ = 0;
  }
  std::shared_ptr<std::byte> allocation(chunk_, chunk_.get() + used_);
  used_ += bytes;
  return allocation;
}

void Scratch::grow(size_t bytes) {
  data_ = map_huge_pages(2 * bytes);
  capacity_ = 2 * bytes;
}

}  // namespace kt
