#include "ops/schedule.h"

#include <algorithm>
#include <numeric>

namespace kt {
namespace {

// One thread runs a follower's whole part. A heavy stage with fewer parts than this would leave many threads idle.
constexpr int kLeastHeavyParts = 64;

// Followers interrupt a thread's stream of weights. For one row on two threads that costs more than it saves, so the
// rows times the threads must be at least this.
constexpr int kLeastRowsTimesThreads = 5;
// With this many parts for each thread, whole parts are fine enough as tasks.
constexpr int kAmpleParts = 16;

bool is_heavy(const Stage& stage) { return stage.run_tasks != nullptr; }

template <class Work>
void run_timed(Step& step, double Costs::* seconds, const Work& work) {
  if (!seconds) return work();
  const Stopwatch clock;
  work();
  step.costs.*seconds += clock.seconds();
}

void run_whole(Step& step, const Stage& stage) {
  run_timed(step, stage.seconds, [&] {
    if (!is_heavy(stage)) return stage.run(step, {});
    step.device.pool.for_each_run(stage.count_tasks(step),
                                  [&](int begin, int end) { stage.run_tasks(step, begin, end); });
  });
}

}  // namespace

void Schedule::add(Stage stage) {
  const Place at = place(stage);
  if (stage.uses.empty()) {
    first_open_level_ = at.level;
    histories_.clear();
    sources_.clear();
  }
  for (const Use& use : stage.uses) {
    const Place user{at.level, at.chain, use.is_by_part};
    if (use.is_written) {
      histories_[use.data] = {user, {}};
      std::erase_if(sources_, [&](const auto& each) { return each.first == use.data || each.second == use.data; });
    } else {
      histories_[use.data].readers.push_back(user);
    }
  }

  if (at.level == int(levels_.size())) levels_.emplace_back();
  Level& level = levels_[at.level];
  if (at.chain < 0) return level.serial.push_back(std::move(stage));
  if (at.chain == int(level.chains.size())) {
    level.chains.push_back({{stage}, {}, stage.parts});
  } else {
    Chain& chain = level.chains[at.chain];
    chain.parts = std::gcd(chain.parts, stage.parts);
    chain.followers.push_back({std::move(stage)});
  }
  arrange(level);
}

void Schedule::add_unless_done(Stage stage, const void* source, const void* target) {
  if (const auto found = sources_.find(target); found != sources_.end() && found->second == source) return;
  add(std::move(stage));
  sources_[target] = source;
}

// The earlier stages that write what this one uses, or read what it writes.
std::vector<Schedule::Place> Schedule::find_conflicts(const Stage& stage) {
  std::vector<Place> conflicts;
  for (const Use& use : stage.uses) {
    const History& history = histories_[use.data];
    std::vector<Place> users = use.is_written ? history.readers : std::vector<Place>();
    if (history.writer) users.push_back(*history.writer);
    for (const Place& user : users) conflicts.push_back({user.level, user.chain, user.is_by_part && use.is_by_part});
  }
  return conflicts;
}

// `latest` are the stage's conflicts in one loop, and it has none after them.
bool Schedule::can_follow(const Stage& stage, std::span<const Place> latest) const {
  const auto is_in_step = [&](const Place& each) { return each.is_by_part && each.chain == latest[0].chain; };
  if (!std::ranges::all_of(latest, is_in_step)) return false;
  const Chain& chain = levels_[latest[0].level].chains[latest[0].chain];
  const int parts = std::gcd(chain.parts, stage.parts);
  if (is_heavy(stage) || std::ranges::any_of(chain.followers, is_heavy)) return parts >= kLeastHeavyParts;
  return parts > 1 || chain.parts == 1;
}

Schedule::Place Schedule::place(const Stage& stage) {
  const int last = levels_.size() - 1;
  int level = stage.uses.empty() ? last + !levels_.back().chains.empty() : first_open_level_;
  std::vector<Place> conflicts = find_conflicts(stage);
  if (!conflicts.empty()) {
    const Place latest = std::ranges::max(conflicts, {}, &Place::time);
    std::erase_if(conflicts, [&](const Place& each) { return each.time() < latest.time(); });
    if (latest.chain >= 0 && can_follow(stage, conflicts)) return latest;
    level = latest.level + (latest.chain >= 0);
  }
  return {level, !is_heavy(stage) ? -1 : level > last ? 0 : int(levels_[level].chains.size())};
}

// Small chains go first. Their tasks fall to a few threads, whose other tasks can then be stolen in time.
void Schedule::arrange(Level& level) {
  size_t counters = 0;
  for (Chain& chain : level.chains) {
    chain.first_counter = counters;
    if (!chain.followers.empty()) counters += chain.parts;
  }
  counters_.resize(std::max(counters_.size(), counters));
  level.order.resize(level.chains.size());
  std::iota(level.order.begin(), level.order.end(), 0);
  std::ranges::stable_sort(level.order, {}, [&](int chain) { return level.chains[chain].leader.parts; });
}

void Schedule::run(Step& step) {
  if (step.rows == 0) return;
  try {
    for (Level& level : levels_) {
      for (const Stage& stage : level.serial) run_whole(step, stage);
      run_loop(step, level);
    }
  } catch (...) {
    std::ranges::fill(counters_, Counter{});
    throw;
  }
}

void Schedule::run_loop(Step& step, Level& level) {
  const int threads = step.device.pool.size();
  const bool may_fuse = step.rows <= kFewRows && step.rows * threads >= kLeastRowsTimesThreads;
  double Costs::* seconds = nullptr;
  ranges_.clear();
  for (int index : level.order) {
    Chain& chain = level.chains[index];
    chain.leader.tasks = chain.leader.count_tasks(step);
    chain.is_fused = may_fuse && chain.leader.tasks > 0 && !chain.followers.empty();
    chain.is_by_part = chain.is_fused && chain.parts >= std::min(chain.leader.tasks, kAmpleParts * threads);
    ranges_.push_back(chain.is_by_part ? chain.parts : chain.leader.tasks);
    if (chain.leader.seconds) seconds = chain.leader.seconds;
    for (Placed& follower : chain.followers) {
      if (chain.is_fused && is_heavy(follower)) follower.tasks = follower.count_tasks(step);
    }
  }
  run_timed(step, seconds, [&] {
    step.device.pool.for_each_of(ranges_, [&](int range, int begin, int end) {
      const Chain& chain = level.chains[level.order[range]];
      if (!chain.is_fused) return chain.leader.run_tasks(step, begin, end);
      for (int task = begin; task < end; ++task) run_fused(step, chain, task);
    });
  });
  for (const Chain& chain : level.chains) {
    if (chain.is_fused) continue;
    for (const Stage& follower : chain.followers) run_whole(step, follower);
  }
}

void Schedule::run_fused(Step& step, const Chain& chain, int task) {
  const Part part{chain.is_by_part ? task : task / (chain.leader.tasks / chain.parts), chain.parts};
  if (chain.is_by_part) {
    chain.leader.run_part(step, part);
  } else {
    chain.leader.run_tasks(step, task, task + 1);
    if (!finish_task(chain, part.index)) return;
  }
  for (const Placed& follower : chain.followers) follower.run_part(step, part);
}

// Returns whether it was the last of its part.
bool Schedule::finish_task(const Chain& chain, int part) {
  const std::atomic_ref finished(counters_[chain.first_counter + part].finished);
  if (finished.fetch_add(1, std::memory_order_acq_rel) + 1 < chain.leader.tasks / chain.parts) return false;
  finished.store(0, std::memory_order_relaxed);
  return true;
}

void Schedule::Placed::run_part(Step& step, Part part) const {
  if (!is_heavy(*this)) return run(step, part);
  run_tasks(step, part.first(tasks), part.first(tasks) + part.size(tasks));
}

}  // namespace kt
