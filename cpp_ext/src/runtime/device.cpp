#include "runtime/device.h"

#include <algorithm>
#include <chrono>
#include <cstring>

namespace kt {

double measure_read_bandwidth(Device& device, size_t bytes) {
  constexpr size_t kTaskBytes = size_t{2} << 20;
  constexpr int kPasses = 5;
  const int tasks = std::max<size_t>(1, bytes / kTaskBytes);
  const std::shared_ptr<std::byte> buffer = map_huge_pages(tasks * kTaskBytes);
  device.pool.for_each(tasks, [&](int task) { std::memset(buffer.get() + task * kTaskBytes, 1, kTaskBytes); });

  double seconds[kPasses];
  for (double& pass : seconds) {
    const auto start = std::chrono::steady_clock::now();
    device.pool.for_each(tasks,
                         [&](int task) { device.kernels.stream_read(buffer.get() + task * kTaskBytes, kTaskBytes); });
    pass = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }
  std::ranges::sort(seconds);
  return tasks * kTaskBytes / seconds[kPasses / 2];
}

}  // namespace kt
