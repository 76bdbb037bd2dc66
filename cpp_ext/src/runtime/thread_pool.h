#pragma once

#include <atomic>
#include <cstdint>
#include <exception>
#include <span>
#include <thread>
#include <vector>

#include "runtime/idle_tasks.h"
#include "runtime/signal.h"

namespace kt {

// A parallel for loop with work stealing. It owns size() - 1 threads, and runs one loop at a time on them and the
// caller.
//
// Each thread starts on a contiguous share of the tasks, so that it streams through memory, and then
// takes from the others' shares. A loop ends when its tasks are done, whoever did them: a thread that
// is descheduled holds up only the few that it has claimed.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  ~ThreadPool();

  int size() const { return static_cast<int>(shares_.size()); }

  // Thread i stays on cpus[i]. Thread 0 is the caller.
  void pin(std::span<const int> cpus);

  // Calls body(task) for each task in [0, tasks). If any throws, so does this, once no task is running.
  template <class Body>
  void for_each(int tasks, const Body& body) {
    if (tasks <= 1 || size() == 1) {
      for (int task = 0; task < tasks; ++task) body(task);
      return;
    }
    run(tasks, &body, [](const void* context, int task) { (*static_cast<const Body*>(context))(task); });
  }

  // The same for work that can wait, from one other thread than the one that calls `for_each`. The pool's threads take
  // these tasks only between loops, and one at a time. Unless the caller helps, it sleeps and leaves its core to them.
  void for_each_when_idle(int tasks, bool caller_helps, const std::function<void(int)>& body);

 private:
  using Function = void (*)(const void* context, int task);

  // The next task in the low half and the end in the high half, so that one exchange claims from either.
  struct alignas(kCacheLine) Share {
    std::atomic<uint64_t> range{0};
  };

  void run(int tasks, const void* context, Function function);
  void work(int thread);
  void attempt(int task) noexcept;
  void stop();
  void serve(int thread);

  std::vector<Share> shares_;
  // Read only while holding a task, which keeps the loop that set them from ending.
  const void* context_ = nullptr;
  Function function_ = nullptr;
  std::atomic<bool> stopping_{false};
  std::atomic<bool> has_failed_{false};
  std::exception_ptr failure_;  // set by whoever set has_failed_
  alignas(kCacheLine) std::atomic<int> unfinished_{0};
  Signal started_;
  IdleTasks idle_tasks_;
  std::vector<std::thread> threads_;
};

}  // namespace kt
