#pragma once

#include <atomic>
#include <cstdint>
#include <exception>
#include <functional>
#include <optional>
#include <span>
#include <thread>
#include <vector>

#include "runtime/idle_tasks.h"
#include "runtime/loop_trace.h"
#include "runtime/signal.h"
#include "runtime/turns.h"

namespace kt {

// A parallel for loop with work stealing. It owns size() - 1 threads, and runs one loop at a time on them and the
// caller.
//
// Each thread starts on a contiguous share of the tasks, so that it streams through memory, and then
// takes from the others' shares. A loop ends when its tasks are done, whoever did them: a thread that
// is descheduled holds up only the few that it has claimed. Each share counts its own finished tasks and the caller
// reads them all, so there is no cache line that every thread writes.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  ~ThreadPool();

  // The threads to cut tasks for.
  int size() const { return trace_ ? trace_->threads : count_threads(); }

  // Thread i stays on cpus[i]. Thread 0 is the caller.
  void pin(std::span<const int> cpus);

  // Calls body(task) for each task in [0, tasks). If any throws, so does this, once no task is running, and some may
  // never have run. A loop within a task runs on that task's thread.
  template <class Body>
  void for_each(int tasks, const Body& body) {
    if (tasks == 1) return body(0);
    for_each_run(tasks, [&](int begin, int end) {
      for (int task = begin; task < end; ++task) body(task);
    });
  }

  // The same, but it calls body(begin, end) for each run of tasks that a thread claims. No run is empty.
  template <class Body>
  void for_each_run(int tasks, const Body& body) {
    for_each_of({&tasks, 1}, [&](int, int begin, int end) { body(begin, end); });
  }

  // One loop over several ranges of tasks, which calls body(range, begin, end) for runs that cover [0, ranges[range]).
  // Thread t of n starts on the t-th n-th of every range, so it reads the same rows of a matrix whatever else is in the
  // loop.
  template <class Body>
  void for_each_of(std::span<const int> ranges, const Body& body) {
    run(ranges, &body, [](const void* context, int range, int begin, int end) {
      (*static_cast<const Body*>(context))(range, begin, end);
    });
  }

  // Whether the task after this one is another thread's to start on, so that prefetching for it would waste bandwidth.
  bool ends_share(int task, int tasks) const { return uint32_t(task + 1) * size() % tasks < uint32_t(size()); }

  // Calls `work`, whose loops are cut for this many threads but run on the caller alone, and returns their times.
  std::vector<TracedLoop> trace(int threads, const std::function<void()>& work);

  // The same for work that can wait, from one other thread than the one that calls `for_each`. The pool's threads take
  // these tasks only between loops, and one at a time. Unless the caller helps, it sleeps and leaves its core to them.
  void for_each_when_idle(int tasks, bool caller_helps, const std::function<void(int)>& body);

  // Has the threads look at whose turn it is, although there is no loop.
  void wake() { started_.advance(); }

  Turns turns;

 private:
  using Function = void (*)(const void* context, int range, int begin, int end);

  // One thread's tasks, numbered from 0 through its part of each range in turn.
  struct alignas(kCacheLine) Share {
    // The next task in the low half and the end in the high half, so that one exchange claims from either.
    std::atomic<uint64_t> unclaimed{0};
    std::atomic<int> unfinished{0};
  };

  int count_threads() const { return static_cast<int>(shares_.size()); }
  int first_task(int tasks, int thread) const { return ceil_div<int64_t>(int64_t{tasks} * thread, count_threads()); }
  void run(std::span<const int> ranges, const void* context, Function function);
  void run_in_parallel();
  void work(int thread);
  void run_claimed(int owner, int begin, int end);
  void attempt(int range, int begin, int end) noexcept;
  void stop();
  void serve(int thread);

  std::vector<Share> shares_;
  // Read only while holding a task, which keeps the loop that set them from ending.
  bool is_in_loop_ = false;
  std::span<const int> ranges_;
  const void* context_ = nullptr;
  Function function_ = nullptr;
  std::atomic<bool> stopping_{false};
  std::atomic<bool> has_failed_{false};
  std::exception_ptr failure_;  // set by whoever set has_failed_
  std::optional<LoopTrace> trace_;
  Signal started_;
  IdleTasks idle_tasks_;
  std::vector<std::thread> threads_;
};

}  // namespace kt
