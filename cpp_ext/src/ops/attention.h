#pragma once

#include "ops/kv_cache.h"

namespace kt {

// Causal attention of each token's query heads over its chunk's pages, as far back as the cache's window.
// `sinks` is empty, or has a score for each query head that takes part in its softmax and has no value.
void attention(Device& device, const KvCache& cache, const Batch& batch, Rows queries, float scale,
               std::span<const float> sinks, Rows out);

}  // namespace kt
