#include "runtime/signal.h"

#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>

namespace kt {
namespace {

constexpr int kRoundsBeforeYielding = 32;

void futex(std::atomic<uint32_t>& word, int operation, uint32_t value, const timespec* timeout) {
  syscall(SYS_futex, &word, operation, value, timeout, nullptr, 0);
}

}  // namespace

void cpu_relax(int round) {
  if (round >= kRoundsBeforeYielding) {
    sched_yield();
    return;
  }
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

void Signal::publish(uint32_t value) {
  // A sleeper raises `sleepers_` and then reads the value, and this does the opposite. All four accesses are
  // sequentially consistent, so one side always sees the other and no wake-up is lost.
  value_.store(value);
  if (sleepers_.load() != 0) futex(value_, FUTEX_WAKE, INT_MAX, nullptr);
}

void Signal::advance() {
  value_.fetch_add(1);
  if (sleepers_.load() != 0) futex(value_, FUTEX_WAKE, INT_MAX, nullptr);
}

bool Signal::spin_past(uint32_t seen, std::chrono::microseconds limit) const {
  const auto deadline = std::chrono::steady_clock::now() + limit;
  for (int round = 0; value() == seen; ++round) {
    if (round >= kRoundsBeforeYielding && std::chrono::steady_clock::now() >= deadline) return false;
    cpu_relax(round);
  }
  return true;
}

bool Signal::sleep_past(uint32_t seen, std::chrono::milliseconds limit) {
  const timespec timeout{limit.count() / 1000, limit.count() % 1000 * 1'000'000};
  sleepers_.fetch_add(1);
  if (value_.load() == seen) futex(value_, FUTEX_WAIT, seen, &timeout);
  sleepers_.fetch_sub(1);
  return value() != seen;
}

}  // namespace kt
