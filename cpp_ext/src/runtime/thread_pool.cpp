#include "runtime/thread_pool.h"

#include <pthread.h>

#include <algorithm>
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

ThreadPool::ThreadPool(int threads) : shares_(std::max(threads, 1)) {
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
  started_.advance();
  for (std::thread& thread : threads_) thread.join();
}

void ThreadPool::pin(std::span<const int> cpus) {
  if (int(cpus.size()) != size()) throw std::invalid_argument("pinning needs one CPU for each thread");
  for (int thread = 0; thread < size(); ++thread) {
    cpu_set_t only;
    CPU_ZERO(&only);
    CPU_SET(cpus[thread], &only);  // ignores a number out of range, and the empty set is then refused
    const pthread_t handle = thread == 0 ? pthread_self() : threads_[thread - 1].native_handle();
    if (const int error = pthread_setaffinity_np(handle, sizeof only, &only)) {
      throw std::system_error(error, std::generic_category(), "pinning to CPU " + std::to_string(cpus[thread]));
    }
  }
}

void ThreadPool::run(int tasks, const void* context, Function function) {
  context_ = context;
  function_ = function;
  unfinished_.store(tasks, std::memory_order_relaxed);
  const uint64_t threads = shares_.size();
  for (uint64_t thread = 0; thread < threads; ++thread) {
    const uint64_t begin = ceil_div(tasks * thread, threads), end = ceil_div(tasks * (thread + 1), threads);
    shares_[thread].range.store(end << 32 | begin, std::memory_order_release);
  }
  started_.advance();
  work(0);
  for (int round = 0; unfinished_.load(std::memory_order_acquire) != 0; ++round) cpu_relax(round);
  if (has_failed_.load(std::memory_order_relaxed)) {
    has_failed_ = false;
    std::rethrow_exception(std::exchange(failure_, nullptr));
  }
}

void ThreadPool::for_each_when_idle(int tasks, bool caller_helps, const std::function<void(int)>& body) {
  idle_tasks_.begin(tasks, body);
  started_.advance();
  while ((caller_helps || size() == 1) && idle_tasks_.run_one()) continue;
  idle_tasks_.finish();
}

void ThreadPool::work(int thread) {
  for (int offset = 0; offset < size() && unfinished_.load(std::memory_order_relaxed) != 0; ++offset) {
    std::atomic<uint64_t>& range = shares_[(thread + offset) % size()].range;
    int finished = 0;
    for (Tasks tasks = claim(range, offset == 0); tasks.begin < tasks.end; tasks = claim(range, offset == 0)) {
      for (int task = tasks.begin; task < tasks.end; ++task, ++finished) attempt(task);
    }
    if (finished != 0) unfinished_.fetch_sub(finished, std::memory_order_release);
  }
}

void ThreadPool::attempt(int task) noexcept {
  try {
    function_(context_, task);
  } catch (...) {
    if (!has_failed_.exchange(true)) failure_ = std::current_exception();
  }
}

void ThreadPool::serve(int thread) {
  for (uint32_t seen = started_.value(); !stopping_; seen = started_.value()) {
    work(thread);
    if (idle_tasks_.has_any() && !started_.spin_past(seen, kIdleDelay)) {
      while (started_.value() == seen && idle_tasks_.run_one()) continue;
    }
    if (started_.spin_past(seen, kSpinLimit)) continue;
    while (!started_.sleep_past(seen, 1h)) continue;
  }
}

}  // namespace kt
