// The part of Program that records sparse attention, with its indexers and compressors.
#include "ops/checks.h"
#include "program.h"

namespace kt {

void Program::write_entries(std::shared_ptr<SparseCache> cache, Rows keys, Rows values) {
  require(keys.width == cache->heads * cache->key_size &&
              (cache->latent || cache->value_size == 0 || values.width == cache->heads * cache->value_size),
          "write_entries: widths do not fit the cache");
  use(*cache);
  record_timed([=](Step& step) { store_entries(step.device, *cache, *step.batch, keys, values, step.finite_rows); });
}

void Program::compress(std::shared_ptr<SparseCache> cache, int ratio, std::vector<float> position_bias, Rows out) {
  const int groups = cache->key_size / out.width;
  require(cache->heads == 1 && !cache->format.is_integer() && !cache->latent && ratio > 0 &&
              (groups == 1 || groups == 2) && cache->key_size == groups * out.width && cache->window == groups * ratio,
          "compress: the cache does not hold the groups");
  require(position_bias.empty() ||
              (cache->value_size == cache->key_size && position_bias.size() == size_t(ratio) * cache->key_size),
          "compress: the bias does not fit the gates");
  use(*cache);
  record_timed([=](Step& step) { kt::compress(step.device, *cache, *step.batch, ratio, position_bias, out); });
}

void Program::select(std::shared_ptr<SparseCache> keys, IndexerRule rule, Rows queries,
                     std::optional<Rows> head_weights, Selection out) {
  require(std::min({rule.heads, rule.top_k, rule.span}) > 0 && rule.local_blocks.value_or(0) >= 0 && keys->heads == 1 &&
              keys->window == 0 && !keys->format.is_integer(),
          "select: the rule or the cache is not an indexer's");
  require(queries.width == rule.heads * keys->key_size && has_width(head_weights, rule.heads) &&
              out.width == rule.lists() * rule.list_size(),
          "select: widths do not fit");
  use(*keys);
  record_timed(
      [=](Step& step) {
        kt::select(step.device, *keys, *step.batch, rule, queries, head_weights, out, step.finite_rows);
      },
      &Costs::indexer_seconds);
}

void Program::attend_sparse(std::vector<Source> sources, Rows queries, float scale, std::vector<float> sinks,
                            Rows out) {
  require(!sources.empty(), "attend_sparse: no sources");
  const auto shape_of = [](const SparseCache& cache) {
    return std::tuple(cache.heads, cache.key_size, cache.value_size, cache.latent, cache.format.type);
  };
  const SparseCache& first = *sources[0].cache;
  for (const auto& [cache, selection, lists] : sources) {
    require(shape_of(*cache) == shape_of(first), "attend_sparse: the caches differ");
    require(!selection || ((lists == 1 || lists == first.heads) && selection->width % lists == 0),
            "attend_sparse: a selection does not fit the heads");
    use(*cache);
  }
  const int heads = queries.width / first.key_size;
  require(queries.width % (first.heads * first.key_size) == 0 && out.width == heads * first.value_size,
          "attend_sparse: widths do not fit the cache");
  require(sinks.empty() || int(sinks.size()) == heads, "attend_sparse: sinks do not fit the heads");
  record_timed([=](Step& step) { sparse_attention(step.device, sources, *step.batch, queries, scale, sinks, out); });
}

}  // namespace kt
