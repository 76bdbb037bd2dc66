// Lets two thread pools in different processes share CPUs, by keeping one thread of each pair asleep.
//
// An engine and its workers never compute at once for long, and each has a thread for every core. If the idle ones
// spun, even with sched_yield, the kernel would give them their fair half of each CPU. If they all slept on one futex,
// one thread would have to wake them all, twice in every layer. So each pair of threads has a futex of its own, its
// baton: the thread that runs out of work wakes the other and sleeps, on all CPUs at once.
#pragma once

#include <chrono>
#include <memory>
#include <mutex>
#include <vector>

#include "runtime/signal.h"

namespace kt {

enum class Side : uint32_t { kEngine, kWorker };

// A thread's place in a pair. It is the worker's turn from when the engine waits for a job until that job is finished.
struct Seat {
  Side side;
  std::shared_ptr<Signal> baton;  // its value is the side that may run; it keeps the other two mapped as well
  const Signal* awaited;          // the number of the last job that the engine has waited for
  const Signal* finished;         // and of the last that the worker has finished
};

// The seats of one pool's threads. Whoever changes the turn must then wake its own pool, whose threads call `give_way`.
class Turns {
 public:
  explicit Turns(int threads) : places_(threads) {}

  // Only the pool's caller uses these three.
  bool is_seated() const { return places_[0].is_taken; }
  void take_seats(const std::vector<Seat>& seats);
  void leave_seats();

  // Sleeps for as long as it is the other side's turn, and returns false if `limit` passes first.
  bool give_way(int thread, std::chrono::milliseconds limit);

 private:
  struct alignas(kCacheLine) Place {
    std::atomic<bool> is_taken{false};
    std::mutex in_use;  // held while the thread reads its seat or sleeps in it
    Seat seat;
  };

  std::vector<Place> places_;
};

}  // namespace kt
