#include "ops/channel.h"

#include <poll.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <algorithm>
#include <system_error>
#include <utility>

namespace kt {

using Clock = std::chrono::steady_clock;

struct Channel::Header {
  Signal submitted;
  Signal doorbell;                 // what idle workers sleep on
  Signal awaited;                  // the last job that the engine has waited for, if the sides take turns
  int32_t job[2];                  // the layer, and the number of tokens
  std::atomic<int32_t> lost;       // one more than the index of a worker that has died
  std::atomic<int32_t> is_polled;  // whether jobs may come with no doorbell
  std::atomic<int32_t> takes_turns;
};

struct Channel::Report {
  Signal finished;
  std::atomic<double> seconds;  // that all jobs so far took this worker
  std::atomic<uint64_t> bytes;  // of weights that they read
  std::atomic<int32_t> threads;

  // The rest is the worker's own.
  uint32_t rings_heard;
  Clock::time_point last_active;
};

namespace {

using namespace std::chrono_literals;

constexpr auto kSpinLimit = 2000us;
// How long a GPU may work between two jobs. After that the workers sleep, and look only once in a liveness interval.
constexpr auto kPollLimit = 250ms;
constexpr auto kLivenessInterval = 100ms;
constexpr size_t kHeaderBytes = 4 * kCacheLine, kReportBytes = 2 * kCacheLine;
constexpr int kMaxBatons = CPU_SETSIZE;

size_t batons_offset(const ChannelShape& shape) { return kHeaderBytes + shape.workers * kReportBytes; }

size_t hidden_stride(const ChannelShape& shape) {
  return (round_up(shape.hidden_size * sizeof(float), kCacheLine) | kCacheLine) / sizeof(float);
}

size_t hidden_offset(const ChannelShape& shape, int index) {
  return batons_offset(shape) + kMaxBatons * sizeof(Signal) +
         index * hidden_stride(shape) * shape.capacity * sizeof(float);
}

bool has_closed(int socket) {
  pollfd watch{socket, POLLRDHUP, 0};
  return poll(&watch, 1, 0) > 0;
}

bool await(Signal& signal, uint32_t seen) {
  return signal.spin_past(seen, kSpinLimit) || signal.sleep_past(seen, kLivenessInterval);
}

// A Signal's first word is its value.
template <class T>
int32_t* first_word(T& field) {
  return reinterpret_cast<int32_t*>(&field);
}

}  // namespace

size_t Channel::size_in_bytes(const ChannelShape& shape) {
  const size_t choices = size_t(shape.capacity) * shape.experts_per_token;
  return hidden_offset(shape, shape.workers + 1) + choices * (sizeof(int32_t) + sizeof(float));
}

Channel::Channel(int memory_fd, const ChannelShape& shape, std::vector<int> peers)
    : shape(shape), peers_(std::move(peers)), counted_(shape.workers) {
  static_assert(sizeof(Header) == kHeaderBytes && sizeof(Report) == kReportBytes);
  const size_t bytes = size_in_bytes(shape);
  struct stat status;
  if (fstat(memory_fd, &status) != 0 || size_t(status.st_size) != bytes) {
    throw std::invalid_argument("the shared memory does not have the channel's size");
  }
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, memory_fd, 0);
  if (memory == MAP_FAILED) throw std::system_error(errno, std::generic_category(), "mapping the expert channel");
  memory_ = {static_cast<std::byte*>(memory), [bytes](std::byte* start) { munmap(start, bytes); }};
}

Channel::Header& Channel::header() const { return *reinterpret_cast<Header*>(memory_.get()); }

Channel::Report& Channel::report(int worker) const {
  return reinterpret_cast<Report*>(memory_.get() + kHeaderBytes)[worker];
}

Rows Channel::hidden_rows(int index) const {
  return {reinterpret_cast<float*>(memory_.get() + hidden_offset(shape, index)), hidden_stride(shape),
          shape.hidden_size};
}

Routing Channel::routing() const {
  const int width = shape.experts_per_token;
  auto* experts = reinterpret_cast<int32_t*>(memory_.get() + hidden_offset(shape, shape.workers + 1));
  auto* weights = reinterpret_cast<float*>(experts + size_t(shape.capacity) * width);
  return {{experts, size_t(width), width}, {weights, size_t(width), width}};
}

void Channel::submit(Device& device, int layer, Rows x, int tokens, Routing chosen) {
  if (const auto message = failure()) throw WorkerLost(*message);
  job_clock_ = {};
  const Rows rows = inputs();
  const Routing shared = routing();
  for_each_row(device, tokens, [&](int token) {
    std::copy_n(x[token], rows.width, rows[token]);
    std::copy_n(chosen.experts[token], shared.experts.width, shared.experts[token]);
    std::copy_n(chosen.weights[token], shared.weights.width, shared.weights[token]);
  });
  publish_job(layer, tokens);
}

void Channel::wait(Device& device, Rows out) {
  const double seconds_before_waiting = job_clock_.seconds();
  if (device.pool.turns.is_seated()) give_turn(device.pool);
  if (!await_reports()) throw WorkerLost(*failure());
  for_each_row(device, header().job[1], [&](int token) {
    std::copy_n(sums(0)[token], out.width, out[token]);
    for (int worker = 1; worker < shape.workers; ++worker) {
      device.kernels.axpby(out[token], 1, sums(worker)[token], 1, out.width, out[token]);
    }
  });
  record_costs(seconds_before_waiting);
  if (std::exchange(wants_turns_, false)) start_turns(device.pool);  // every worker has now stated its threads
}

std::vector<Seat> Channel::seats_of(int worker, Side side) const {
  auto* baton = reinterpret_cast<Signal*>(memory_.get() + batons_offset(shape));
  for (int earlier = 0; earlier < worker; ++earlier) baton += report(earlier).threads;
  std::vector<Seat> seats;
  for (int thread = 0; thread < report(worker).threads; ++thread) {
    seats.push_back({side, {memory_, baton + thread}, &header().awaited, &report(worker).finished});
  }
  return seats;
}

void Channel::start_turns(ThreadPool& pool) {
  int threads = 0;
  for (int worker = 0; worker < shape.workers; ++worker) threads += report(worker).threads;
  if (threads != pool.size() || threads > kMaxBatons) return;
  std::vector<Seat> seats;
  for (int worker = 0; worker < shape.workers; ++worker) {
    std::ranges::move(seats_of(worker, Side::kEngine), std::back_inserter(seats));
  }
  header().awaited.publish(header().submitted.value());
  pool.turns.take_seats(seats);
  header().takes_turns = true;
}

// Returns when the first worker has finished or died.
void Channel::give_turn(ThreadPool& pool) {
  header().awaited.publish(header().submitted.value());
  pool.wake();
  while (!pool.turns.give_way(0, kLivenessInterval) && !has_closed(peers_.at(0))) continue;
}

void Channel::announce(int layer, int tokens) noexcept {
  if (header().lost) return;  // the other workers may still be reading the last job
  job_clock_ = {};
  publish_job(layer, tokens);
}

void Channel::await_sums() noexcept {
  const double seconds_before_waiting = job_clock_.seconds();
  if (await_reports()) record_costs(seconds_before_waiting);
}

std::optional<std::string> Channel::failure() const {
  if (!header().lost) return std::nullopt;
  return "expert worker " + std::to_string(header().lost - 1) + " has died";
}

Channel::Flags Channel::flags() const {
  const RowsOf<int32_t> finished{first_word(report(0).finished), kReportBytes / sizeof(int32_t), 1};
  return {first_word(header().submitted), header().job, first_word(header().lost), finished};
}

void Channel::expect_jobs() {
  if (!watchdog_.joinable()) {
    header().is_polled = true;
    watchdog_ = std::jthread([this](const std::stop_token& stop) { watch_workers(stop); });
  }
  ring_doorbell();
}

void Channel::ring_doorbell() { header().doorbell.publish(header().doorbell.value() + 1); }

void Channel::watch_workers(const std::stop_token& stop) {
  std::vector<pollfd> watches;
  for (const int peer : peers_) watches.push_back({peer, POLLRDHUP, 0});
  while (poll(watches.data(), watches.size(), kLivenessInterval.count()) <= 0) {
    if (stop.stop_requested()) return;
  }
  header().lost = 1 + (std::ranges::find_if(watches, &pollfd::revents) - watches.begin());
}

Channel::Call* Channel::call(int layer, int tokens) {
  if (tokens < 1 || tokens > shape.capacity) throw std::invalid_argument("the rows do not fit the channel");
  return &calls_.try_emplace({layer, tokens}, Call{this, layer, tokens}).first->second;
}

void Channel::publish_job(int layer, int tokens) {
  header().job[0] = layer;
  header().job[1] = tokens;
  header().submitted.publish(header().submitted.value() + 1);
  ring_doorbell();
  seconds_submitting_ = job_clock_.seconds();
}

bool Channel::await_reports() {
  if (header().lost) return false;
  const uint32_t previous_job = header().submitted.value() - 1;
  for (int worker = 0; worker < shape.workers; ++worker) {
    while (!await(report(worker).finished, previous_job)) {
      if (!has_closed(peers_.at(worker))) continue;
      header().lost = 1 + worker;
      return false;
    }
  }
  return true;
}

// Takes in what the workers have done since the last call, and returns the slowest one's time. The caller has the lock.
double Channel::add_reported_costs() {
  double slowest = 0;
  for (int worker = 0; worker < shape.workers; ++worker) {
    const double seconds = report(worker).seconds;
    const uint64_t bytes = report(worker).bytes;
    slowest = std::max(slowest, seconds - std::exchange(counted_[worker].expert_seconds, seconds));
    costs_.expert_bytes += bytes - std::exchange(counted_[worker].expert_bytes, bytes);
  }
  costs_.expert_seconds += slowest;
  return slowest;
}

void Channel::record_costs(double seconds_before_waiting) {
  const std::lock_guard lock(costs_mutex_);
  const double slowest = add_reported_costs();
  // If the hand-off cost nothing, the job would last as long as the slowest worker, or as the engine's own work
  // meanwhile, or as both if they take turns. Any time beyond that is the hand-off's.
  const double meanwhile = seconds_before_waiting - seconds_submitting_;
  const double work = header().takes_turns ? slowest + meanwhile : std::max(slowest, meanwhile);
  costs_.hand_off_seconds += std::max(0.0, job_clock_.seconds() - work);
}

Costs Channel::take_costs() {
  const std::lock_guard lock(costs_mutex_);
  add_reported_costs();  // of the jobs that a GPU submitted
  return std::exchange(costs_, {});
}

// Sleeps until the engine waits for a job. It gives up after a short while.
bool Channel::await_turn(ThreadPool& pool, int worker) {
  if (!pool.turns.is_seated()) {
    pool.turns.take_seats(seats_of(worker, Side::kWorker));
    pool.wake();
  }
  return pool.turns.give_way(0, kLivenessInterval);
}

// Spins if there has just been a job or a ring, and otherwise sleeps. Either way it gives up after a short while.
bool Channel::await_job(Report& own) {
  Header& shared = header();
  const uint32_t done = own.finished.value(), rings = shared.doorbell.value();
  if (std::exchange(own.rings_heard, rings) != rings) own.last_active = Clock::now();
  if (Clock::now() - own.last_active < (shared.is_polled ? kPollLimit : kSpinLimit)) {
    return shared.submitted.spin_past(done, kSpinLimit);
  }
  if (shared.submitted.value() == done) shared.doorbell.sleep_past(rings, kLivenessInterval);
  return shared.submitted.value() != done;
}

bool Channel::serve(Device& device, int worker, const std::map<int, std::vector<ExpertLayer>>& layers) {
  const Routing chosen = routing();
  const Rows out = sums(worker);
  Report& own = report(worker);
  own.threads = device.pool.size();
  for (const auto deadline = Clock::now() + kLivenessInterval; Clock::now() < deadline;) {
    if (!(header().takes_turns ? await_turn(device.pool, worker) : await_job(own))) continue;
    const Stopwatch clock;
    const int tokens = std::min(header().job[1], shape.capacity);
    if (const auto layer = layers.find(header().job[0]); layer != layers.end() && !layer->second.empty()) {
      own.bytes += run_experts(device, layer->second, inputs(), tokens, &chosen, out);
    } else {  // the layer is too small for every worker to have a part
      std::fill(out[0], out[tokens], 0.0f);
    }
    own.seconds += clock.seconds();
    own.finished.publish(header().submitted.value());
    own.last_active = Clock::now();
    if (device.pool.turns.is_seated()) device.pool.wake();
  }
  if (!has_closed(peers_.at(0))) return true;
  device.pool.turns.leave_seats();
  return false;
}

void kt_channel_submit(void* argument) noexcept {
  const auto& call = *static_cast<Channel::Call*>(argument);
  call.channel->announce(call.layer, call.tokens);
}

void kt_channel_wait(void* argument) noexcept { static_cast<Channel::Call*>(argument)->channel->await_sums(); }

}  // namespace kt
