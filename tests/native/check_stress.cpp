// Drives the pool, the channel and the operations with many more threads than cores, for the sanitizers to watch.
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include <deque>
#include <iostream>
#include <numeric>
#include <random>

#include "program.h"
#include "weights/unpacking.h"

using namespace kt;

namespace {

constexpr int kThreads = 24;
constexpr int kHidden = 96, kInner = 40, kExperts = 6, kActive = 2, kTokens = 70, kPages = 19, kVocabulary = 50;

std::mt19937 random_bits(3);

void expect(bool condition, const char* claim) {
  std::cout << claim << ": " << (condition ? "ok" : "FAILED") << std::endl;
  if (!condition) std::exit(1);
}

// Exactly sized and on the heap, where the sanitizer sees an overrun.
struct Buffer {
  Buffer(int rows, int width) : values(rows * width), width(width) {
    for (float& value : values) value = std::uniform_real_distribution<float>(-1, 1)(random_bits);
  }
  operator Rows() { return {values.data(), size_t(width), width}; }

  std::vector<float> values;
  int width;
};

std::shared_ptr<Matrices> random_matrices(Device& device, int count, int rows, int columns) {
  auto matrices = std::make_shared<Matrices>(device, format_index("F32"), count, rows, columns, true);
  for (int index = 0; index < count; ++index) {
    const Buffer weights(rows, columns);
    matrices->load(device, index, {reinterpret_cast<const std::byte*>(weights.values.data()), columns * sizeof(float)});
  }
  return matrices;
}

std::vector<float> random_floats(int count) { return Buffer(1, count).values; }

ExpertLayer random_experts(Device& device) {
  const ExpertBiases biases{random_floats(kExperts * kInner), random_floats(kExperts * kInner),
                            random_floats(kExperts * kHidden)};
  return {random_matrices(device, kExperts, kInner, kHidden),
          random_matrices(device, kExperts, kInner, kHidden),
          random_matrices(device, kExperts, kHidden, kInner),
          0,
          std::make_shared<ExpertBiases>(biases),
          Clamp{7, 1.7f}};
}

// Unpacks into exactly sized memory, on another thread, while the pool runs loops.
void check_unpacking(const Kernels& kernels) {
  constexpr int kRows = 3 * kStripRows + 5, kColumns = 256;
  Device device(kThreads, kernels);
  bool is_lossless = true;
  for (int format = 0; format < kFormatCount; ++format) {
    Matrices matrices(device, format, 1, kRows, kColumns, true);
    const size_t width = matrices.row_bytes();
    std::vector<std::byte> file(kRows * width), out(file.size());
    for (std::byte& value : file) value = std::byte(random_bits());
    matrices.load(device, 0, {file.data(), width});
    const Unpacking part{&matrices, {0}, {out.data(), width, width}, 0};
    std::thread unpacker([&] { unpack(device, {&part, 1}, format % 2); });
    for (int loop = 0; loop < 5; ++loop) device.pool.for_each(kThreads, [](int) { std::this_thread::yield(); });
    unpacker.join();
    is_lossless &= out == file;
  }
  expect(is_lossless, "unpacking beside other loops gives the file's bytes");
}

void check_pool() {
  ThreadPool pool(kThreads);
  bool each_ran_once = true;
  for (int loop = 0; loop < 3000; ++loop) {
    std::vector<int> runs(random_bits() % 100);
    pool.for_each(runs.size(), [&](int task) {
      if (task % 7 == 0) std::this_thread::yield();  // or on few cores the caller would do them all
      ++runs[task];
    });
    each_ran_once &= std::ranges::all_of(runs, [](int count) { return count == 1; });
    if (loop % 500 == 0) std::this_thread::sleep_for(std::chrono::milliseconds(20));  // lets the threads fall asleep
  }
  expect(each_ran_once, "the pool runs each task once");

  const int ranges[] = {3, 0, 100, 1};
  std::vector<std::vector<int>> runs;
  for (int tasks : ranges) runs.emplace_back(tasks);
  pool.for_each_of(ranges, [&](int range, int begin, int end) {
    if (begin >= end) throw std::logic_error("a run of tasks is empty");
    for (int task = begin; task < end; ++task) pool.for_each(2, [&](int) { ++runs[range][task]; });
  });
  expect(std::ranges::all_of(runs, [](const auto& range) { return std::ranges::count(range, 2) == std::ssize(range); }),
         "a loop runs all its ranges, and the loops within its tasks");

  std::atomic<int> started = 0;
  int started_before_throw = 0;
  try {
    pool.for_each(500, [&](int task) {
      std::this_thread::yield();
      if (++started, task % 3 == 0) throw std::bad_alloc();
    });
  } catch (const std::bad_alloc&) {
    started_before_throw = started;
  }
  pool.for_each(10, [&](int) { ++started; });
  expect(started_before_throw > 0 && started == started_before_throw + 10,
         "a task's exception reaches the caller, and the pool carries on");
}

// The sanitizer tracks addresses, so the two sides share one mapping and one Channel.
// As a CUDA stream would: on a thread of its own, while the engine's thread asks for costs.
void check_host_functions(Channel& channel) {
  std::fill_n(channel.routing().experts[0], kActive, -1);
  std::jthread stream([call = channel.call(5, 1)] {
    kt_channel_submit(call);
    kt_channel_wait(call);
  });
  const Costs costs = channel.take_costs();
  stream.join();
  expect(costs.expert_bytes > 0 && !channel.failure() && channel.sums(channel.shape.workers - 1)[0][0] == 0,
         "the C functions run a job, whose experts of -1 add nothing");
}

void check_channel(bool takes_turns) {
  constexpr int kWorkers = 3;
  const ChannelShape shape{kTokens, kHidden, kActive, kWorkers};
  const int memory = memfd_create("channel", 0);
  int sockets[2];
  expect(ftruncate(memory, Channel::size_in_bytes(shape)) == 0 && socketpair(AF_UNIX, SOCK_STREAM, 0, sockets) == 0,
         "the channel opens");
  Channel channel(memory, shape, std::vector(kWorkers, sockets[0]));

  Device engine(kWorkers * kThreads / 4, *supported_kernels().front());
  const std::map<int, std::vector<ExpertLayer>> layers{{5, {random_experts(engine)}}};
  std::vector<std::jthread> workers;
  for (int worker = 0; worker < kWorkers; ++worker) {
    workers.emplace_back([&, worker] {
      Device device(kThreads / 4, engine.kernels);
      while (channel.serve(device, worker, layers)) continue;
    });
  }

  Buffer weights(kTokens, kActive), local(kTokens, kHidden), remote(kTokens, kHidden);
  std::vector<int32_t> chosen(kTokens * kActive);
  const Routing routing{{chosen.data(), kActive, kActive}, weights};
  if (takes_turns) channel.take_turns();
  bool sums_match = true;
  for (int job = 0; job < 150; ++job) {
    const int tokens = job % 10 ? 1 + job % 3 : kTokens;
    Buffer x(tokens, kHidden);
    for (int32_t& expert : chosen) expert = random_bits() % kExperts;
    channel.submit(engine, 5, x, tokens, routing);
    run_experts(engine, layers.at(5), x, tokens, &routing, local);
    channel.wait(engine, remote);
    for (int index = 0; index < tokens * kHidden; ++index)
      sums_match &= remote.values[index] == kWorkers * local.values[index];
  }
  expect(sums_match, "workers give the engine's own sums");
  expect(engine.pool.turns.is_seated() == takes_turns, "the sides take turns if asked to");

  if (!takes_turns) check_host_functions(channel);

  close(sockets[1]);
  workers.clear();
  channel.submit(engine, 5, local, 1, routing);
  bool noticed = false;
  try {
    channel.wait(engine, remote);
  } catch (const WorkerLost&) {
    noticed = true;
  }
  expect(noticed, "a dead worker is noticed");
  kt_channel_submit(channel.call(5, 1));
  kt_channel_wait(channel.call(5, 1));
  expect(channel.failure().has_value(), "the C functions return after it, and the failure stays");
}

// Step after step of two requests. The first keeps a state in mid-chunk, and has dropped the pages behind its window.
Batch batch_at(int step, int window, int first_count = kTokens - 1) {
  std::vector<int32_t> pages(kPages - 1), tokens(first_count);
  std::iota(pages.begin(), pages.end(), 0);
  for (int32_t& token : tokens) token = random_bits() % kVocabulary;
  Chunk first{step * (kTokens - 1), {pages, {0}}, {{2, 1}, {first_count, 0}}};
  std::fill_n(first.tables[0].begin(), window_start(first.start, window) / kPageSize, INT32_MIN);
  Batch batch;
  batch.append(tokens, first);
  batch.append(std::vector{step}, {step, {{kPages - 1}, {2}}, {{1, 2}}});
  return batch;
}

// Every operation once, at sizes that are no multiple of any tile, over two segments of attention.
std::vector<float> run_layer(int threads, const Kernels& kernels, bool latent, KvType type, int window) {
  constexpr int kHeadSize = 24, kHeads = kHidden / kHeadSize, kSteps = 5;
  const int value_size = latent ? 16 : kHeadSize;
  random_bits.seed(4);
  const auto device = std::make_shared<Device>(threads, kernels);
  Program program(device, kTokens, 2);
  std::deque<Buffer> buffers;
  const auto fresh = [&](int width) -> Rows { return buffers.emplace_back(program.capacity(), width); };
  const auto project = [&](Rows x, int count, int rows) {
    const Rows out = fresh(count * rows);
    program.linear(x, {{random_matrices(*device, count, rows, x.width / count), {}, out}});
    return out;
  };

  const Rows embedded = fresh(kHidden), normed = fresh(kHidden), angles = fresh(4), queries = fresh(kHidden);
  const Rows attended = fresh(kHeads * value_size), expert_sums = fresh(kHidden), summed = fresh(kHidden);
  program.embed(random_matrices(*device, 1, kVocabulary, kHidden), 2, embedded);
  program.rms_norm(embedded, std::vector(20, 0.5f), 1e-6f, kHeadSize, normed);
  program.rope_angles({1, 0.1f}, 1, 0, angles);
  program.rope(normed, angles, kHeadSize, 20, latent, queries);
  const Rows keys = project(normed, 1, kHeadSize);
  const auto cache = std::make_shared<KvCache>(0, kPages, 1, KvFormat{type, kHeadSize, value_size, latent}, window);
  program.write_cache(cache, keys, keys);
  program.attend(cache, queries, 0.1f, random_floats(kHeads), attended);
  // With heads of 128 values, the convolution and the delta rule are fused.
  const DeltaShape shape = type == KvType::kInt8 ? DeltaShape{1, 2, 128, 128, false} : DeltaShape{1, 2, 13, 35, false};
  const Rows convolved = fresh(shape.channels()), dt = project(normed, 1, 2), beta = project(normed, 2, 1);
  const Rows delta_out = fresh(2 * shape.value_size), gated = fresh(delta_out.width);
  program.convolve(std::make_shared<Convolution>(1, 3, 4, random_floats(shape.channels() * 4)),
                   project(attended, 1, shape.channels()), convolved);
  program.delta_rule(std::make_shared<DeltaRule>(1, 3, shape, std::vector{-0.1f, -3.0f}, random_floats(2)),
                     {convolved, dt, beta}, delta_out);
  program.gate(delta_out, project(normed, 1, gated.width), latent, gated);
  const Rows mixed = project(gated, 2, kHidden / 2);
  std::vector<int32_t> chosen(kTokens * kActive);
  const Routing routing{{chosen.data(), kActive, kActive}, fresh(kActive)};
  program.route({Scoring::kSigmoid, true, 1, 3, 2, 2, std::vector(kExperts, 0.1f)}, project(mixed, 1, kExperts),
                std::nullopt, routing);
  std::vector<int64_t> load(kExperts);
  program.count_routing(routing, load);
  program.routed_experts(random_experts(*device), mixed, routing, expert_sums);
  program.add(mixed, expert_sums, 0.5f, summed);
  program.select_outputs(summed, buffers.emplace_back(2, kHidden));

  for (int step = 0; step < kSteps; ++step) {
    // The first page is full after one step. Another thread reads it during the later ones.
    std::jthread copier([&] {
      const Pages all({cache});
      std::vector<std::byte> bytes(all.page_bytes());
      if (step > 0) all.read(0, bytes);
    });
    // The last step has few rows, so its stages follow each other within loops.
    const int count = step + 1 < kSteps ? kTokens - 1 : 3;
    program.run(batch_at(step, window, count), std::vector{0, count});
  }
  return buffers.back().values;
}

// The same for sparse attention between hyper-connections. Its indexer has a key for each two tokens, or picks blocks.
std::vector<float> run_sparse_layer(int threads, const Kernels& kernels, bool picks_blocks) {
  constexpr int kSize = 22, kHeads = 2, kStreams = 3, kWidth = kHeads * kSize, kRatio = 2, kSteps = 4;
  random_bits.seed(5);
  const auto device = std::make_shared<Device>(threads, kernels);
  Program program(device, kTokens, 2);
  std::deque<Buffer> buffers;
  const auto fresh = [&](int width) -> Rows { return buffers.emplace_back(program.capacity(), width); };
  const auto cache = [&](int group, SparseShape shape, KvType type, Rows keys) {
    const auto made = std::make_shared<SparseCache>(group, kPages, shape, type);
    program.write_entries(made, keys, keys);
    return made;
  };

  const Rows streams = fresh(kStreams * kWidth), merged = fresh(kWidth), queries = fresh(kWidth), pooled = fresh(kSize);
  const std::vector weights{fresh(kStreams), fresh(kStreams), fresh(kStreams * kStreams)};
  constexpr int kLogits = kStreams * (2 + kStreams);
  program.stream_weights({kStreams, 5, 1e-6f, random_floats(3), random_floats(kLogits)}, fresh(kLogits), weights);
  program.merge_streams(streams, weights[0], merged);
  program.layer_norm(merged, random_floats(kWidth), random_floats(kWidth), 1e-6f, queries);
  program.compress(cache(0, {1, kWidth, kWidth, false, 2 * kRatio, 1, kPageSize}, KvType::kFloat16, merged), kRatio,
                   random_floats(kRatio * kWidth), pooled);
  const int ratio = picks_blocks ? 1 : kRatio;
  const IndexerRule rule{kHeads, 131, kRatio, !picks_blocks, picks_blocks ? std::optional(1) : std::nullopt};
  std::vector<int32_t> lists(kTokens * rule.lists() * rule.list_size());
  const Selection selection{lists.data(), lists.size() / kTokens, int(lists.size() / kTokens)};
  program.select(cache(2, {1, kSize, 0, false, 0, ratio, kPageSize / ratio}, KvType::kFloat16, pooled), rule, queries,
                 fresh(kHeads), selection);
  const auto entries =
      cache(2, {kHeads, kSize, kSize, false, 0, 1, kPageSize}, picks_blocks ? KvType::kInt8 : KvType::kInt16, merged);
  const Rows attended = fresh(kWidth), spread = fresh(streams.width), matches = fresh(kStreams);
  program.attend_sparse({{entries, selection, rule.lists()}}, queries, 0.2f, random_floats(kHeads), attended);
  program.spread({attended, weights[1], streams, weights[2]}, spread);
  program.match_streams(spread, streams, matches);
  const Rows joined = fresh(spread.width + kStreams), activated = fresh(joined.width);
  program.concatenate({spread, matches}, joined);
  program.activate(joined, Function::kTanh, 0.5f, 2, activated);
  program.select_outputs(activated, buffers.emplace_back(2, activated.width));

  for (int step = 0; step < kSteps; ++step) {
    Batch batch = batch_at(step, 0);
    for (Chunk& chunk : batch.chunks) chunk.tables.push_back(chunk.tables[0]);
    program.run(batch, std::vector{kTokens - 2, kTokens - 1});
  }
  return buffers.back().values;
}

}  // namespace

int main() {
  check_pool();
  for (const bool takes_turns : {false, true}) check_channel(takes_turns);
  for (const Kernels* kernels : supported_kernels()) {
    check_unpacking(*kernels);
    for (bool picks_blocks : {false, true}) {
      expect(run_sparse_layer(kThreads, *kernels, picks_blocks) == run_sparse_layer(1, *kernels, picks_blocks),
             "threads do not change a sparse layer");
    }
    for (bool latent : {false, true}) {
      for (KvType type : {KvType::kFloat16, KvType::kInt8, KvType::kInt16}) {
        const int window = latent == (type == KvType::kInt8) ? 0 : 37;
        expect(run_layer(kThreads, *kernels, latent, type, window) == run_layer(1, *kernels, latent, type, window),
               "threads do not change a layer");
      }
    }
  }
}
