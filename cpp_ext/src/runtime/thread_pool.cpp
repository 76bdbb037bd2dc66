#include "runtime/thread_pool.h"

#include <pthread.h>

#include <algorithm>
#include <numeric>
#include <stdexcept>
#include <string>
#include <system_error>
#include <utility>

namespace kt {
namespace {

using namespace std::chrono_literals;

constexpr auto kSpinLimit = 2000us;  // outlasts the sampling between two steps
constexpr auto kIdleDelay = 30us;    // outlasts the gap between two loops of one operation

constexpr uint64_t kOneOffTheEnd = uint64_t{1} << 32;

struct Tasks {
  int begin;
  int end;
};

// Work stealing. A share's owner takes tasks from its front and other threads from its back, so that each reads memory
// in order. A claim is a quarter of what is left, which means few atomic operations at first and an even finish.
Tasks claim(std::atomic<uint64_t>& share, bool is_owner) {
  uint64_t range = share.load(std::memory_order_relaxed);
  while (true) {
    const int begin = static_cast<uint32_t>(range), end = range >> 32, count = ceil_div(end - begin, 4);
    if (count == 0) return {0, 0};
    const uint64_t rest = is_owner ? range + count : range - count * kOneOffTheEnd;
    if (share.compare_exchange_weak(range, rest, std::memory_order_acquire, std::memory_order_relaxed)) {
      return is_owner ? Tasks{begin, begin + count} : Tasks{end - count, end};
    }
  }
}

}  // namespace

ThreadPool::ThreadPool(int threads) : turns(std::max(threads, 1)), shares_(std::max(threads, 1)) {
  try {
    for (int thread = 1; thread < threads; ++thread) threads_.emplace_back([this, thread] { serve(thread); });
  } catch (const std::system_error& error) {
    stop();
    throw std::system_error(error.code(), "starting " + std::to_string(threads) + " threads");
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  stopping_ = true;
  turns.leave_seats();
  started_.advance();
  for (std::thread& thread : threads_) thread.join();
}

void ThreadPool::pin(std::span<const int> cpus) {
  if (int(cpus.size()) != count_threads()) throw std::invalid_argument("pinning needs one CPU for each thread");
  for (int thread = 0; thread < count_threads(); ++thread) {
    cpu_set_t only;
    CPU_ZERO(&only);
    CPU_SET(cpus[thread], &only);  // ignores a number out of range, and the empty set is then refused
    const pthread_t handle = thread == 0 ? pthread_self() : threads_[thread - 1].native_handle();
    if (const int error = pthread_setaffinity_np(handle, sizeof only, &only)) {
      throw std::system_error(error, std::generic_category(), "pinning to CPU " + std::to_string(cpus[thread]));
    }
  }
}

std::vector<TracedLoop> ThreadPool::trace(int threads, const std::function<void()>& work) {
  if (threads < 1) throw std::invalid_argument("a trace needs at least one thread");
  trace_.emplace(threads);
  try {
    work();
  } catch (...) {
    trace_.reset();
    throw;
  }
  std::vector<TracedLoop> loops = trace_->finish();
  trace_.reset();
  return loops;
}

void ThreadPool::run(std::span<const int> ranges, const void* context, Function function) {
  if (!is_in_loop_ && (trace_ || count_threads() > 1) && std::reduce(ranges.begin(), ranges.end()) > 1) {
    is_in_loop_ = true;
    ranges_ = ranges;
    context_ = context;
    function_ = function;
    trace_ ? trace_->run(ranges, [&](int range, int task) { attempt(range, task, task + 1); }) : run_in_parallel();
    is_in_loop_ = false;
    if (has_failed_.load(std::memory_order_relaxed)) {
      has_failed_ = false;
      std::rethrow_exception(std::exchange(failure_, nullptr));
    }
    return;
  }
  for (size_t range = 0; range < ranges.size(); ++range) {
    if (ranges[range] > 0) function(context, range, 0, ranges[range]);
  }
}

void ThreadPool::run_in_parallel() {
  for (int thread = 0; thread < count_threads(); ++thread) {
    int count = 0;
    for (int tasks : ranges_) count += first_task(tasks, thread + 1) - first_task(tasks, thread);
    shares_[thread].unfinished.store(count, std::memory_order_relaxed);
    shares_[thread].unclaimed.store(count * kOneOffTheEnd, std::memory_order_release);
  }
  started_.advance();
  work(0);
  for (const Share& share : shares_) {
    for (int round = 0; share.unfinished.load(std::memory_order_acquire) != 0; ++round) cpu_relax(round);
  }
}

void ThreadPool::for_each_when_idle(int tasks, bool caller_helps, const std::function<void(int)>& body) {
  idle_tasks_.begin(tasks, body);
  started_.advance();
  while ((caller_helps || count_threads() == 1) && idle_tasks_.run_one()) continue;
  idle_tasks_.finish();
}

// A thread that is still looking for tasks when the next loop starts goes back to its own share.
void ThreadPool::work(int thread) {
  const uint32_t loop = started_.value();
  for (int offset = 0; offset < count_threads() && (thread == 0 || started_.value() == loop); ++offset) {
    const int owner = (thread + offset) % count_threads();
    Share& share = shares_[owner];
    int finished = 0;
    for (Tasks tasks; (tasks = claim(share.unclaimed, offset == 0)).begin < tasks.end;) {
      run_claimed(owner, tasks.begin, tasks.end);
      finished += tasks.end - tasks.begin;
    }
    if (finished != 0) share.unfinished.fetch_sub(finished, std::memory_order_release);
  }
}

void ThreadPool::run_claimed(int owner, int begin, int end) {
  for (int range = 0; end > 0; ++range) {
    const int first = first_task(ranges_[range], owner), count = first_task(ranges_[range], owner + 1) - first;
    if (std::max(begin, 0) < count) attempt(range, first + std::max(begin, 0), first + std::min(end, count));
    begin -= count;
    end -= count;
  }
}

void ThreadPool::attempt(int range, int begin, int end) noexcept {
  try {
    function_(context_, range, begin, end);
  } catch (...) {
    if (!has_failed_.exchange(true)) failure_ = std::current_exception();
  }
}

void ThreadPool::serve(int thread) {
  for (uint32_t seen = started_.value(); !stopping_; seen = started_.value()) {
    turns.give_way(thread, 1h);
    work(thread);
    if (idle_tasks_.has_any() && !started_.spin_past(seen, kIdleDelay)) {
      while (started_.value() == seen && idle_tasks_.run_one()) continue;
    }
    if (started_.spin_past(seen, kSpinLimit)) continue;
    while (!started_.sleep_past(seen, 1h)) continue;
  }
}

}  // namespace kt
