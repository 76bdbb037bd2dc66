// The shared memory through which an engine hands a layer's tokens to its expert workers.
//
// The engine writes a job and raises `submitted`. Each worker writes its partial sums and raises its own
// `finished` to match. There is one job at a time. A Unix socket beside the memory tells each side, by
// closing, that the other has died.
//
// The engine's part may also be played by a GPU's kernels, which reach this memory through a mapping: see `Flags`.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#include "ops/costs.h"
#include "ops/experts.h"

namespace kt {

struct ChannelShape {
  int capacity;  // tokens
  int hidden_size;
  int experts_per_token;
  int workers;
};

struct WorkerLost : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// One process's end of the channel. It owns its mapping of the shared memory, but not the sockets. On the engine's
// side, submitting and waiting must alternate, and a lost worker stays lost.
class Channel {
 public:
  static size_t size_in_bytes(const ChannelShape& shape);

  // Maps zeroed memory of that size. `peers` are the sockets to all workers, or a worker's one to the
  // engine; they must stay open as long as the channel is used.
  Channel(int memory_fd, const ChannelShape& shape, std::vector<int> peers);

  const ChannelShape shape;

  // The engine's side. `wait` adds the workers' sums in their order, and throws WorkerLost rather than hang.
  void submit(Device& device, int layer, Rows x, int tokens, Routing routing);
  void wait(Device& device, Rows out);

  // For an engine whose threads are on the workers' CPUs. The workers then start a job at `wait`, and the two sides
  // hand each CPU over instead of both spinning: see `Turns`. The engine's threads pair up with the workers', in order.
  // If their numbers differ, this has no effect.
  void take_turns() { wants_turns_ = true; }

  // The same as `submit` and `wait` for a caller who moves the rows itself and cannot take an exception, such as a CUDA
  // stream. Once a worker is lost, both return at once and the sums mean nothing.
  void announce(int layer, int tokens) noexcept;
  void await_sums() noexcept;
  std::optional<std::string> failure() const;

  struct Call {
    Channel* channel;
    int layer;
    int tokens;
  };
  // The argument of the two C functions below. It lives as long as the channel.
  Call* call(int layer, int tokens);

  // The words through which a GPU submits a job and waits for it. It writes the rows and `job`, then raises `submitted`
  // by one, and polls until every worker's `finished` equals that or `lost` is not zero. Once that is so, it must leave
  // the routing and `submitted` alone.
  struct Flags {
    int32_t* submitted;
    int32_t* job;  // the layer, and the number of tokens
    int32_t* lost;
    RowsOf<int32_t> finished;  // a row for each worker
  };
  Flags flags() const;

  // A GPU can neither wake a sleeping worker nor see a socket close. So call this before each step in which one submits
  // jobs: the workers then poll for a while, and from the first call on a thread raises `lost` when one of them dies.
  void expect_jobs();

  std::span<std::byte> memory() const { return {memory_.get(), size_in_bytes(shape)}; }
  Rows inputs() const { return hidden_rows(0); }
  Routing routing() const;
  Rows sums(int worker) const { return hidden_rows(1 + worker); }

  // Of the jobs since the last call. Any thread may ask.
  Costs take_costs();

  // A worker's side: does the engine's jobs, with some stacks for each layer. It returns about every 100 ms so that
  // Python can handle signals, and returns false once the engine is gone.
  bool serve(Device& device, int worker, const std::map<int, std::vector<ExpertLayer>>& layers);

 private:
  struct Header;
  struct Report;

  Header& header() const;
  Report& report(int worker) const;
  Rows hidden_rows(int index) const;  // the inputs, then each worker's sums

  void publish_job(int layer, int tokens);
  void ring_doorbell();
  void watch_workers(const std::stop_token& stop);
  std::vector<Seat> seats_of(int worker, Side side) const;
  void start_turns(ThreadPool& pool);
  void give_turn(ThreadPool& pool);
  bool await_turn(ThreadPool& pool, int worker);
  bool await_job(Report& own);
  bool await_reports();
  double add_reported_costs();
  void record_costs(double seconds_before_waiting);

  std::shared_ptr<std::byte> memory_;
  std::vector<int> peers_;
  bool wants_turns_ = false;
  std::map<std::pair<int, int>, Call> calls_;

  Stopwatch job_clock_;
  double seconds_submitting_ = 0;
  std::mutex costs_mutex_;
  Costs costs_;
  std::vector<Costs> counted_;  // how much of each worker's totals is in `costs_`, or has been taken from there

  std::jthread watchdog_;  // last, so that it ends before the mapping does
};

// `announce` and `await_sums` as CUDA host functions. The argument is a Channel::Call.
extern "C" void kt_channel_submit(void* call) noexcept;
extern "C" void kt_channel_wait(void* call) noexcept;

}  // namespace kt
