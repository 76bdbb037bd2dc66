#include "runtime/idle_tasks.h"

#include <utility>

namespace kt {

void IdleTasks::begin(int tasks, const std::function<void(int)>& body) {
  body_ = &body;
  tasks_ = tasks;
  loops_before_ = finished_loops_.value();
  unfinished_.store(tasks, std::memory_order_relaxed);
  unclaimed_.store(tasks, std::memory_order_release);
}

void IdleTasks::finish() {
  while (tasks_ > 0 && !finished_loops_.sleep_past(loops_before_, std::chrono::hours(1))) continue;
  if (has_failed_.exchange(false)) std::rethrow_exception(std::exchange(failure_, nullptr));
}

bool IdleTasks::run_one() noexcept {
  const int left = has_any() ? unclaimed_.fetch_sub(1, std::memory_order_acquire) : 0;
  if (left <= 0) return false;
  try {
    (*body_)(tasks_ - left);
  } catch (...) {
    if (!has_failed_.exchange(true)) failure_ = std::current_exception();
  }
  if (unfinished_.fetch_sub(1, std::memory_order_acq_rel) == 1) finished_loops_.advance();
  return true;
}

}  // namespace kt
