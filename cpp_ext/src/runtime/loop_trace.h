// A record of parallel loops that were run on one thread, from which benchmarks/many_cores.py derives what many could
// do.
#pragma once

#include <chrono>
#include <span>
#include <utility>
#include <vector>

namespace kt {

struct TracedLoop {
  double serial_seconds = 0;                     // since the loop before
  std::vector<std::vector<float>> task_seconds;  // for each of the loop's ranges
};

// Owns the loops so far. Its own bookkeeping falls outside all the times that it records.
class LoopTrace {
 public:
  explicit LoopTrace(int threads) : threads(threads) {}

  const int threads;  // that the operations are to cut their tasks for

  template <class Body>
  void run(std::span<const int> ranges, const Body& body) {
    TracedLoop loop{lap()};
    for (int tasks : ranges) loop.task_seconds.emplace_back(tasks);
    lap();
    for (size_t range = 0; range < ranges.size(); ++range) {
      for (int task = 0; task < ranges[range]; ++task) {
        body(range, task);
        loop.task_seconds[range][task] = lap();
      }
    }
    loops_.push_back(std::move(loop));
    lap();
  }

  // The last entry has no tasks, and holds the serial time after the last loop.
  std::vector<TracedLoop> finish() {
    loops_.push_back({lap()});
    return std::move(loops_);
  }

 private:
  using Clock = std::chrono::steady_clock;

  double lap() {
    const Clock::time_point now = Clock::now();
    return std::chrono::duration<double>(now - std::exchange(last_, now)).count();
  }

  std::vector<TracedLoop> loops_;
  Clock::time_point last_ = Clock::now();
};

}  // namespace kt
