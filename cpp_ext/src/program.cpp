#include "program.h"

#include "ops/checks.h"
#include "ops/rowwise.h"

namespace kt {

void check_expert_layer(const ExpertLayer& layer, int hidden_size) {
  const Matrices &gate = *layer.gate, &up = *layer.up, &down = *layer.down;
  require(gate.is_loaded() && up.is_loaded() && down.is_loaded(), "experts: weights are not loaded");
  require(up.count() == gate.count() && down.count() == gate.count(), "experts: counts differ");
  require(up.rows() == gate.rows() && down.columns() == gate.rows(), "experts: inner sizes differ");
  require(gate.columns() == hidden_size && up.columns() == hidden_size && down.rows() == hidden_size,
          "experts: weights do not fit the input");
  if (!layer.biases) return;
  const auto fits = [](const std::vector<float>& bias, const Matrices& weights) {
    return bias.size() == size_t(weights.count()) * weights.rows();
  };
  require(fits(layer.biases->gate, gate) && fits(layer.biases->up, up) && fits(layer.biases->down, down),
          "experts: biases do not fit the weights");
}

Program::Program(std::shared_ptr<Device> device, int max_tokens, int max_outputs)
    : device_(std::move(device)),
      max_tokens_(max_tokens),
      max_outputs_(max_outputs),
      for_all_rows_(*device_, max_tokens),
      for_outputs_(*device_, max_outputs) {}

void Program::record_last_convolution() {
  if (const auto last = std::exchange(last_convolution_, std::nullopt)) {
    record_timed([=](Step& step) { kt::convolve(step.device, *last->convolution, *step.batch, last->x, last->out); });
  }
}

Schedule& Program::schedule() {
  record_last_convolution();
  return selection_ ? for_outputs_ : for_all_rows_;
}

void Program::record_elementwise(const std::vector<Rows>& buffers, std::function<void(Step&, Part)> operation) {
  Stage stage{
      .uses = {writes(buffers.back().data).by_part()}, .parts = strips_of(buffers.back().width), .run = operation};
  for (const Rows& input : std::span(buffers).first(buffers.size() - 1))
    stage.uses.push_back(reads(input.data).by_part());
  schedule().add(stage);
}

void Program::embed(std::shared_ptr<Matrices> table, float scale, Rows out) {
  require(!selection_ && table->is_loaded() && table->columns() == out.width, "embed: table does not fit");
  vocabulary_size_ = std::min(vocabulary_size_, table->rows());
  record([=](Step& step) { kt::embed(step.device, *table, step.batch->tokens, scale, out); });
}

void Program::rms_norm(Rows x, std::vector<float> weight, float epsilon, int head_size, Rows out) {
  const int size = weight.size();
  require(size > 0 && (size <= head_size || size == x.width) && x.width % head_size == 0 && out.width == x.width,
          "rms_norm: widths do not fit");
  const auto run = [=](Step& step, Part part) {
    const std::span all(weight);
    const std::span own = size > head_size ? all.subspan(part.first(size), part.size(size)) : all;
    kt::rms_norm(step.device, part.of(x), step.rows, own, epsilon, head_size, part.of(out));
  };
  schedule().add(
      {.uses = {reads(x.data).by_part(), writes(out.data).by_part()}, .parts = x.width / head_size, .run = run});
}

void Program::layer_norm(Rows x, std::vector<float> weight, std::vector<float> bias, float epsilon, Rows out) {
  require(int(weight.size()) == x.width && bias.size() == weight.size() && out.width == x.width,
          "layer_norm: widths differ");
  record([=](Step& step) { kt::layer_norm(step.device, x, step.rows, weight, bias, epsilon, out); });
}

void Program::linear(Rows x, std::vector<Projection> projections) {
  require(!projections.empty(), "linear: no weights");
  const int heads = projections[0].weights->count(), columns = projections[0].weights->columns();
  const int passed = x.width / heads - columns;
  require(x.width % heads == 0 && passed >= 0 && (passed == 0 || heads > 1 || projections.size() == 1),
          "linear: weights do not fit the input");
  for (const auto& [weights, bias, out] : projections) {
    require(weights->is_loaded() && weights->count() == heads && weights->columns() == columns,
            "linear: weights differ");
    require(out.width == heads * (weights->rows() + passed), "linear: weights do not fit the output");
    require(bias.empty() || int(bias.size()) == weights->rows(), "linear: bias does not fit");
  }
  record_linear(schedule(), x, projections);
}

void Program::rope_angles(std::vector<float> frequencies, float magnitude, int lag, Rows out) {
  require(!selection_ && out.width == 2 * int(frequencies.size()), "rope_angles: widths do not fit");
  schedule().add({.uses = {writes(out.data)}, .run = [=](Step& step, Part) {
                    kt::rope_angles(step.device, step.batch->positions, frequencies, magnitude, lag, out);
                  }});
}

void Program::mrope_angles(Rows positions, std::vector<int32_t> axes, std::vector<float> frequencies, float magnitude,
                           Rows out) {
  require(!selection_ && out.width == 2 * int(frequencies.size()) && axes.size() == frequencies.size() &&
              all_below(axes, positions.width),
          "mrope_angles: widths do not fit");
  schedule().add({.uses = {reads(positions.data), writes(out.data)}, .run = [=](Step& step, Part) {
                    kt::mrope_angles(step.device, positions, step.rows, axes, frequencies, magnitude, out);
                  }});
}

void Program::rope(Rows x, Rows angles, int head_size, int offset, bool interleaved, Rows out) {
  require(offset >= 0 && angles.width > 0 && offset + angles.width <= head_size && x.width % head_size == 0 &&
              out.width == x.width,
          "rope: widths do not fit");
  const auto run = [=](Step& step, Part part) {
    kt::rope(step.device, part.of(x), step.rows, angles, head_size, offset, interleaved, part.of(out));
  };
  schedule().add({.uses = {reads(x.data).by_part(), reads(angles.data), writes(out.data).by_part()},
                  .parts = x.width / head_size,
                  .run = run});
}

void Program::use(const LayerPages& cache, int window, int page_size) {
  const Group group{cache.pages(), window, page_size};
  require(!selection_, "a cache is used after the outputs are selected");
  require(groups_.emplace(cache.group, group).first->second == group, "the layers of a cache group differ");
}

void Program::record_timed(std::function<void(Step&)> operation, double Costs::* seconds) {
  schedule().add({.run = [=](Step& step, Part) { operation(step); }, .seconds = seconds});
}

void Program::write_cache(std::shared_ptr<KvCache> cache, Rows keys, Rows values) {
  require(keys.width == cache->heads * cache->key_size &&
              (cache->latent || values.width == cache->heads * cache->value_size),
          "write_cache: widths do not fit the cache");
  use(*cache, cache->window, kPageSize);
  // As one task, it runs beside MLA's query projection. It times itself, since that loop is no part of attention.
  const auto store = [=](Step& step, int) {
    const Stopwatch clock;
    store_keys_and_values(step.device, *cache, *step.batch, keys, values, step.finite_rows);
    step.costs.attention_seconds += clock.seconds();
  };
  schedule().add({.uses = {reads(keys.data), reads(values.data), writes(cache.get())},
                  .count_tasks = [](Step&) { return 1; },
                  .run_tasks = each_task(store)});
}

void Program::attend(std::shared_ptr<KvCache> cache, Rows queries, float scale, std::vector<float> sinks, Rows out,
                     int longest_chunk, std::optional<Rows> ends) {
  const int heads = queries.width / cache->key_size;
  require(queries.width % (cache->heads * cache->key_size) == 0 && out.width == heads * cache->value_size,
          "attend: widths do not fit the cache");
  require(sinks.empty() || int(sinks.size()) == heads, "attend: sinks do not fit the heads");
  require(has_width(ends, 1), "attend: a token has one end");
  use(*cache, cache->window, kPageSize);
  record_attention(schedule(), cache, queries, scale, sinks, out, longest_chunk, ends);
}

void Program::attend_expanded(std::shared_ptr<KvCache> cache, LatentExpansion weights, int longest_absorbed,
                              Rows queries, float scale, Rows out) {
  const Matrices &keys = *weights.keys, &values = *weights.values;
  const int heads = keys.count(), key_size = keys.rows() + cache->key_size - cache->value_size;
  require(cache->latent && cache->heads == 1 && cache->window == 0, "attend_expanded: the cache is not MLA's");
  require(keys.is_loaded() && values.is_loaded() && values.count() == heads && keys.columns() == cache->value_size &&
              values.columns() == cache->value_size,
          "attend_expanded: weights do not fit the cache");
  require(queries.width == heads * key_size && out.width == heads * values.rows(),
          "attend_expanded: widths do not fit");
  use(*cache, 0, kPageSize);
  record_timed([=](Step& step) {
    expanded_mla(step.device, *cache, weights, *step.batch, longest_absorbed, queries, scale, out);
  });
}

void Program::convolve(std::shared_ptr<Convolution> convolution, Rows x, Rows out) {
  require(x.width == convolution->channels && out.width == x.width, "convolve: widths do not fit the layer");
  use(*convolution);
  record_last_convolution();
  last_convolution_ = {convolution, x, out};
}

void Program::delta_rule(std::shared_ptr<DeltaRule> rule, DeltaInputs inputs, Rows out) {
  const DeltaShape& shape = rule->shape;
  require(size_t(inputs.mixed.width) == shape.channels() &&
              inputs.dt.width == shape.value_heads * rule->decays_per_head() &&
              inputs.beta.width == shape.value_heads && out.width == shape.value_heads * shape.value_size,
          "delta_rule: widths do not fit the layer");
  // The rule first gathers each head's rows. Convolving them on the way saves a pass over all the channels.
  use(*rule);
  if (last_convolution_ && last_convolution_->out.data == inputs.mixed.data && shape.key_size == Convolution::kBlock &&
      shape.value_size == Convolution::kBlock) {
    inputs.mixed = last_convolution_->x;
    inputs.convolution = last_convolution_->convolution;
    last_convolution_.reset();
  }
  record_delta_rule(schedule(), rule, inputs, out);
}

void Program::gate(Rows x, Rows gates, bool is_silu, Rows out) {
  require(gates.width == x.width && out.width == x.width, "gate: widths differ");
  record_elementwise({x, gates, out}, [=](Step& step, Part part) {
    kt::gate(step.device, part.of(x), step.rows, part.of(gates), is_silu, part.of(out));
  });
}

void Program::activate(Rows x, Function function, float inner, float outer, Rows out) {
  require(out.width == x.width, "activate: widths differ");
  record_elementwise({x, out}, [=](Step& step, Part part) {
    kt::activate(step.device, part.of(x), step.rows, function, inner, outer, part.of(out));
  });
}

void Program::concatenate(std::vector<Rows> parts, Rows out) {
  int width = 0;
  for (const Rows& part : parts) width += part.width;
  require(out.width == width, "concatenate: widths do not fit");
  record([=](Step& step) { kt::concatenate(step.device, parts, step.rows, out); });
}

void Program::route(RoutingRule rule, Rows logits, std::optional<Rows> hashed, Routing out) {
  require(rule.active_groups > 0 && rule.active_groups <= rule.groups && logits.width % rule.groups == 0 &&
              rule.group_voters > 0,
          "route: groups do not fit");
  const int group_size = logits.width / rule.groups;
  require(rule.active_groups == rule.groups || rule.group_voters <= group_size, "route: groups are too small");
  require(out.experts.width == out.weights.width && out.experts.width <= rule.active_groups * group_size &&
              (rule.bias.empty() || int(rule.bias.size()) == logits.width) &&
              (rule.expert_scales.empty() || int(rule.expert_scales.size()) == logits.width) &&
              has_width(hashed, out.experts.width),
          "route: widths do not fit");
  Stage stage{.uses = {reads(logits.data), writes(out.experts.data), writes(out.weights.data)},
              .run = [=](Step& step, Part) { kt::route(step.device, rule, logits, hashed, step.rows, out); }};
  if (hashed) stage.uses.push_back(reads(hashed->data));
  schedule().add(stage);
}

void Program::experts(ExpertLayer layer, Rows x, std::optional<Routing> routing, Rows out) {
  check_expert_layer(layer, x.width);
  require(out.width == x.width && (!routing || routing->experts.width == routing->weights.width),
          "experts: widths do not fit");
  record_experts(schedule(), layer, x, routing, out, /*is_counted=*/false);
}

void Program::routed_experts(ExpertLayer layer, Rows x, Routing routing, Rows out) {
  check_expert_layer(layer, x.width);
  require(out.width == x.width && routing.experts.width == routing.weights.width, "experts: widths do not fit");
  record_experts(schedule(), layer, x, routing, out, /*is_counted=*/true);
}

void Program::count_routing(Routing routing, std::span<int64_t> load) {
  const auto run = [=](Step& step, Part) {
    for (int row = 0; row < step.rows; ++row) {
      for (size_t expert : std::span(routing.experts[row], routing.experts.width)) {
        if (expert < load.size()) ++load[expert];
      }
    }
  };
  schedule().add({.uses = {reads(routing.experts.data), writes(load.data())}, .run = run});
}

void Program::submit(std::shared_ptr<Channel> channel, int layer, Rows x, Routing routing) {
  const ChannelShape& shape = channel->shape;
  require(capacity() <= shape.capacity && x.width == shape.hidden_size &&
              routing.experts.width == shape.experts_per_token && routing.weights.width == shape.experts_per_token,
          "submit: input does not fit the channel");
  record([=](Step& step) { channel->submit(step.device, layer, x, step.rows, routing); });
}

void Program::wait(std::shared_ptr<Channel> channel, Rows out) {
  require(out.width == channel->shape.hidden_size, "wait: output does not fit the channel");
  record([=](Step& step) { channel->wait(step.device, out); });
}

void Program::add(Rows x, Rows y, float scale, Rows out) {
  require(y.width == x.width && out.width == x.width, "add: widths differ");
  record_elementwise({x, y, out}, [=](Step& step, Part part) {
    kt::add(step.device, part.of(x), step.rows, part.of(y), scale, part.of(out));
  });
}

void Program::sum_parts(Rows x, std::vector<float> bias, Rows out) {
  require(x.width % out.width == 0 && (bias.empty() || int(bias.size()) == out.width), "sum_parts: widths do not fit");
  schedule().add({.uses = {reads(x.data), writes(out.data)},
                  .run = [=](Step& step, Part) { kt::sum_parts(step.device, x, step.rows, bias, out); }});
}

void Program::select_outputs(Rows x, Rows out) {
  require(!selection_ && out.width == x.width, "select_outputs: widths differ, or it was recorded before");
  record_last_convolution();
  selection_ = {x, out};
}

void Program::run(const Batch& batch, std::span<const int32_t> outputs) {
  require(int(batch.tokens.size()) <= max_tokens_, "the batch has too many tokens");
  require(all_below(batch.tokens, vocabulary_size_), "a token is outside the vocabulary");
  for (const auto& [index, group] : groups_) {
    group.page_size ? batch.check_pages(index, group.pages, group.window, group.page_size)
                    : batch.check_states(index, group.pages);
  }
  last_batch_size_ = batch.tokens.size();
  std::vector<uint8_t> finite_rows(last_batch_size_, true);
  check_outputs(outputs);
  Step step{*device_, &batch, last_batch_size_, costs_, finite_rows};
  record_last_convolution();
  for_all_rows_.run(step);
  if (selection_) rerun_outputs(outputs);
  finite_chunks_.clear();
  for (const Chunk& chunk : batch.chunks) {
    const auto rows = std::span(finite_rows).subspan(chunk.first_row, chunk.count);
    finite_chunks_.push_back(std::ranges::all_of(rows, std::identity()));
  }
}

void Program::rerun_outputs(std::span<const int32_t> outputs) {
  require(selection_.has_value(), "the program selects no outputs");
  check_outputs(outputs);
  select_rows(*device_, selection_->x, outputs, selection_->out);
  Step step{*device_, nullptr, int(outputs.size()), costs_, {}};
  for_outputs_.run(step);
}

void Program::check_outputs(std::span<const int32_t> outputs) const {
  require(int(outputs.size()) <= max_outputs_ && all_below(outputs, last_batch_size_),
          "the outputs are too many, or not rows of the batch");
}

}  // namespace kt
