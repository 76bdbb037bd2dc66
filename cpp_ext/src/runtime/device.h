#pragma once

#include "kernels/kernels.h"
#include "runtime/memory.h"
#include "runtime/thread_pool.h"
#include "runtime/workspaces.h"

namespace kt {

// The threads, kernels and memory of one process. Operations run on it one at a time, and so share its scratch.
struct Device {
  Device(int threads, const Kernels& kernels) : kernels(kernels), pool(threads) {}

  const Kernels& kernels;
  ThreadPool pool;
  Arena arena;
  Scratch inputs;
  Scratch intermediates;
  std::function<void(int)> pending_merge;  // of attention's splits, which lie in `intermediates`
  Workspaces workspaces;
};

// Bytes per second, with all threads reading a fresh buffer of this size once it has left their caches.
double measure_read_bandwidth(Device& device, size_t bytes);

}  // namespace kt
