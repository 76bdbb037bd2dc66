#pragma once

#include "ops/kv_cache.h"
#include "ops/schedule.h"

namespace kt {

// Paged causal attention, for MHA, GQA and absorbed MLA. Each token's query heads attend to its chunk's pages, as far
// back as the cache's sliding window. `sinks` is empty, or has a score for each query head that takes part in its
// softmax and has no value. The rows of chunks that are longer than `longest_chunk` are not written.
//
// With `ends`, a token attends to the positions before its own end, which may lie ahead of it within its chunk. The
// ends of a chunk's tokens must not fall.
void record_attention(Schedule& schedule, std::shared_ptr<KvCache> cache, Rows queries, float scale,
                      std::vector<float> sinks, Rows out, int longest_chunk, std::optional<Rows> ends);

}  // namespace kt
