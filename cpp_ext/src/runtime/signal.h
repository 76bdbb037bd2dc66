// A counter that threads or processes wait on: spinning while the wait is short, asleep when it is not.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>

#include "runtime/arithmetic.h"

namespace kt {

// All zero bytes is a valid state, so a Signal may live in fresh shared memory.
class alignas(kCacheLine) Signal {
 public:
  uint32_t value() const { return value_.load(std::memory_order_acquire); }

  // Whoever sees the new value also sees all that was written before it.
  void publish(uint32_t value);
  // Publishes the next value. Several threads may call it at once.
  void advance();

  // Waits until the value is no longer `seen`, and returns false if `limit` passes first.
  bool spin_past(uint32_t seen, std::chrono::microseconds limit) const;
  bool sleep_past(uint32_t seen, std::chrono::milliseconds limit);

 private:
  std::atomic<uint32_t> value_{0};
  std::atomic<uint32_t> sleepers_{0};
};

// One round of a spin loop. Later rounds offer the core to others, such as the thread being waited for.
void cpu_relax(int round);

}  // namespace kt
