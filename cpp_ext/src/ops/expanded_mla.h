// MLA in its expanded form: each head's keys and values are made from the cached latents, and attended to as in MHA.
// For DeepSeek a query then takes 320 products with a position instead of the absorbed form's 1,088, but the expansion
// takes 131,072, so only a long chunk gains. The two forms round differently.
#pragma once

#include "ops/kv_cache.h"
#include "weights/matrices.h"

namespace kt {

// Stacks with a matrix for each head, whose columns are the latent.
struct LatentExpansion {
  std::shared_ptr<Matrices> keys, values;
};

// Writes the rows of the chunks that have more than `longest_absorbed` tokens, and leaves the others alone. A query's
// head is its content part and then its RoPE part.
void expanded_mla(Device& device, const KvCache& cache, const LatentExpansion& weights, const Batch& batch,
                  int longest_absorbed, Rows queries, float scale, Rows out);

}  // namespace kt
