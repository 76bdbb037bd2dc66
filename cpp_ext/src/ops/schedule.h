#pragma once

#include <atomic>
#include <map>
#include <optional>
#include <vector>

#include "ops/stage.h"

namespace kt {

// Owns recorded stages, and runs them with the result that running them in order would have, but with few barriers.
//
// A level is some light stages, which the caller runs, and then one parallel loop. Each stage goes into the earliest
// level that the memory it uses allows, so independent stages share a loop. A stage that needs only the same part of
// what a loop computes, such as RoPE after a projection, joins that loop as a follower: whichever thread finishes a
// part goes on to the followers for it, and no thread waits. With many rows, or very few threads, a barrier costs
// little next to the work, so followers then run after the loop.
class Schedule {
 public:
  Schedule(Device& device, int max_rows) : device(device), max_rows(max_rows) {}

  Device& device;
  const int max_rows;

  void add(Stage stage);
  // Adds a stage that only derives `target` from `source`, unless `target` still holds that from an earlier such stage.
  void add_unless_done(Stage stage, const void* source, const void* target);

  void run(Step& step);

 private:
  struct Placed : Stage {
    int tasks = 0;  // in this step

    void run_part(Step& step, Part part) const;
  };

  // A heavy stage and its followers.
  struct Chain {
    Placed leader;
    std::vector<Placed> followers;
    int parts;  // divides those of all its stages
    int first_counter = 0;
    bool is_fused = false;    // in this step, as is the next
    bool is_by_part = false;  // the pool is given whole parts, so there is nothing to count
  };

  struct Level {
    std::vector<Stage> serial;
    std::vector<Chain> chains;
    std::vector<int> order;  // of the chains, from the one with the fewest parts
  };

  // Where a stage that used some memory is.
  struct Place {
    int level;
    int chain;  // -1 if it is among the serial stages
    bool is_by_part = false;

    int time() const { return 2 * level + (chain >= 0); }
  };

  struct History {
    std::optional<Place> writer;
    std::vector<Place> readers;  // since the writer
  };

  struct alignas(kCacheLine) Counter {
    int finished = 0;  // tasks of one part; zero between loops
  };

  std::vector<Place> find_conflicts(const Stage& stage);
  bool can_follow(const Stage& stage, std::span<const Place> latest) const;
  Place place(const Stage& stage);
  void arrange(Level& level);

  void run_loop(Step& step, Level& level);
  void run_fused(Step& step, const Chain& chain, int task);
  bool finish_task(const Chain& chain, int part);

  std::vector<Level> levels_{1};
  std::vector<Counter> counters_;
  std::vector<int> ranges_;

  // These serve only the recording.
  int first_open_level_ = 0;  // that of the last stage that may touch anything
  std::map<const void*, History> histories_;
  std::map<const void*, const void*> sources_;  // of what `add_unless_done` has derived
};

}  // namespace kt
