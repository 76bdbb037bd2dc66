#pragma once

#include <atomic>
#include <exception>
#include <functional>

#include "runtime/signal.h"

namespace kt {

// One loop of tasks that any thread may take, one at a time, when it has nothing else to do.
class IdleTasks {
 public:
  // `body` must live until `finish` returns. One thread calls these two in turn.
  void begin(int tasks, const std::function<void(int)>& body);
  // Waits for every task. If any threw, so does this.
  void finish();

  bool has_any() const { return unclaimed_.load(std::memory_order_relaxed) > 0; }
  // Returns false if no task was left.
  bool run_one() noexcept;

 private:
  // Read only while holding a task, which keeps the loop that set them from ending.
  const std::function<void(int)>* body_ = nullptr;
  int tasks_ = 0;
  uint32_t loops_before_ = 0;
  std::atomic<bool> has_failed_{false};
  std::exception_ptr failure_;                         // set by whoever set has_failed_
  alignas(kCacheLine) std::atomic<int> unclaimed_{0};  // falls below zero when threads race for the last task
  alignas(kCacheLine) std::atomic<int> unfinished_{0};
  Signal finished_loops_;
};

}  // namespace kt
