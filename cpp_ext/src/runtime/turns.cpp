#include "runtime/turns.h"

#include <sched.h>

namespace kt {
namespace {

Side whose_turn(const Seat& seat) {
  return int32_t(seat.awaited->value() - seat.finished->value()) > 0 ? Side::kWorker : Side::kEngine;
}

}  // namespace

void Turns::take_seats(const std::vector<Seat>& seats) {
  leave_seats();
  for (size_t thread = 0; thread < places_.size(); ++thread) {
    const std::lock_guard lock(places_[thread].in_use);
    places_[thread].seat = seats.at(thread);
    places_[thread].is_taken = true;
  }
}

void Turns::leave_seats() {
  for (Place& place : places_) {
    if (!place.is_taken.exchange(false)) continue;
    // The thread may be about to give the baton away, so one wake-up is not enough.
    while (!place.in_use.try_lock()) {
      place.seat.baton->publish(uint32_t(place.seat.side));
      sched_yield();
    }
    place.seat = {};
    place.in_use.unlock();
  }
}

bool Turns::give_way(int thread, std::chrono::milliseconds limit) {
  Place& place = places_[thread];
  if (!place.is_taken.load(std::memory_order_relaxed)) return true;
  const std::lock_guard lock(place.in_use);
  // A thread that saw an old turn gives the baton away wrongly. The other then wakes, sees the turn, and returns it.
  for (Side turn; place.is_taken && (turn = whose_turn(place.seat)) != place.seat.side;) {
    place.seat.baton->publish(uint32_t(turn));
    if (!place.seat.baton->sleep_past(uint32_t(turn), limit)) return false;
  }
  return true;
}

}  // namespace kt
