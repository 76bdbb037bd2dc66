// Recording and running a step, from Python.
#include "bindings/common.h"
#include "program.h"

namespace kt {
namespace {

using Buffer = nb::handle;

Rows rows(const Program& program, nb::handle buffer) { return view<float>(buffer, program.capacity()); }

// None stands for an absent buffer.
template <class T = float>
std::optional<RowsOf<T>> optional_rows(const Program& program, nb::handle buffer) {
  return buffer.is_none() ? std::nullopt : std::optional(view<T>(buffer, program.capacity()));
}

std::vector<Rows> each_rows(const Program& program, const std::vector<nb::handle>& buffers) {
  std::vector<Rows> all;
  for (nb::handle buffer : buffers) all.push_back(rows(program, buffer));
  return all;
}

Routing routing(const Program& program, const std::pair<nb::handle, nb::handle>& buffers) {
  return {view<int32_t>(buffers.first, program.capacity()), rows(program, buffers.second)};
}

Batch make_batch(const std::vector<nb::handle>& chunks) {
  Batch batch;
  for (nb::handle chunk : chunks) {
    batch.append(nb::cast<Indices>(chunk[0]), {nb::cast<int>(chunk[1]), nb::cast<decltype(Chunk::tables)>(chunk[2]),
                                               nb::cast<decltype(Chunk::kept_states)>(chunk[3])});
  }
  return batch;
}

void bind_sparse(nb::module_& module, nb::class_<Program>& program) {
  using Cache = std::shared_ptr<SparseCache>;
  nb::class_<IndexerRule>(module, "IndexerRule")
      .def(nb::init<int, int, int, bool, std::optional<int>>(), "heads"_a, "top_k"_a, "span"_a, "selects_tail"_a,
           "local_blocks"_a.none());
  program
      .def("write_entries", [](Program& p, Cache cache, Buffer keys,
                               Buffer values) { p.write_entries(cache, rows(p, keys), rows(p, values)); })
      .def("compress", [](Program& p, Cache cache, int ratio, Floats position_bias,
                          Buffer out) { p.compress(cache, ratio, position_bias, rows(p, out)); })
      .def(
          "select",
          [](Program& p, Cache keys, const IndexerRule& rule, Buffer queries, Buffer head_weights, Buffer out) {
            p.select(keys, rule, rows(p, queries), optional_rows(p, head_weights), view<int32_t>(out, p.capacity()));
          },
          "keys"_a, "rule"_a, "queries"_a, "head_weights"_a.none(), "out"_a)
      .def("attend_sparse", [](Program& p, const std::vector<std::tuple<Cache, Buffer, int>>& wanted, Buffer queries,
                               float scale, Floats sinks, Buffer out) {
        std::vector<Source> sources;
        for (const auto& [cache, selection, lists] : wanted) {
          sources.push_back({cache, optional_rows<int32_t>(p, selection), lists});
        }
        p.attend_sparse(sources, rows(p, queries), scale, sinks, rows(p, out));
      });
}

void bind_streams(nb::module_& module, nb::class_<Program>& program) {
  nb::class_<StreamRule>(module, "StreamRule").def(nb::init<int, int, float, Floats, Floats>());
  program
      .def(
          "merge_streams",
          [](Program& p, Buffer streams, Buffer weights, Buffer out) {
            p.merge_streams(rows(p, streams), optional_rows(p, weights), rows(p, out));
          },
          "streams"_a, "weights"_a.none(), "out"_a)
      .def(
          "spread",
          [](Program& p, Buffer x, Buffer weights, Buffer streams, Buffer mixing, Buffer out) {
            p.spread({rows(p, x), optional_rows(p, weights), optional_rows(p, streams), optional_rows(p, mixing)},
                     rows(p, out));
          },
          "x"_a, "weights"_a.none(), "streams"_a.none(), "mixing"_a.none(), "out"_a)
      .def("stream_weights",
           [](Program& p, const StreamRule& rule, Buffer logits, const std::vector<Buffer>& outs) {
             p.stream_weights(rule, rows(p, logits), each_rows(p, outs));
           })
      .def("match_streams", [](Program& p, Buffer keys, Buffer queries, Buffer out) {
        p.match_streams(rows(p, keys), rows(p, queries), rows(p, out));
      });
}

// `scoring` is a number, so that callers may give a flag for the sigmoid: those are the enum's first two values.
void bind_routing_rule(nb::module_& module) {
  nb::class_<RoutingRule>(module, "RoutingRule")
      .def(
          "__init__",
          [](RoutingRule* self, int scoring, bool normalise, float scale, int groups, int active_groups,
             int group_voters, Floats bias, Floats expert_scales) {
            new (self) RoutingRule{Scoring(scoring), normalise,    scale, groups,
                                   active_groups,    group_voters, bias,  expert_scales};
          },
          "scoring"_a, "normalise"_a, "scale"_a, "groups"_a, "active_groups"_a, "group_voters"_a, "bias"_a,
          "expert_scales"_a = Floats());
}

}  // namespace

void bind_program(nb::module_& module) {
  using Buffers = std::pair<Buffer, Buffer>;
  nb::class_<Costs>(module, "Costs")
      .def_ro("attention_seconds", &Costs::attention_seconds)
      .def_ro("indexer_seconds", &Costs::indexer_seconds)
      .def_ro("expert_seconds", &Costs::expert_seconds)
      .def_ro("hand_off_seconds", &Costs::hand_off_seconds)
      .def_ro("expert_bytes", &Costs::expert_bytes);
  nb::class_<TracedLoop>(module, "TracedLoop")
      .def_ro("serial_seconds", &TracedLoop::serial_seconds)
      .def_ro("task_seconds", &TracedLoop::task_seconds);
  nb::enum_<Function>(module, "Function")
      .value("identity", Function::kIdentity)
      .value("sigmoid", Function::kSigmoid)
      .value("silu", Function::kSilu)
      .value("tanh", Function::kTanh);
  bind_routing_rule(module);
  nb::class_<Batch>(module, "Batch").def("__init__", [](Batch* self, const std::vector<nb::handle>& chunks) {
    new (self) Batch(make_batch(chunks));
  });

  nb::class_<Program> program(module, "Program");
  bind_sparse(module, program);
  bind_streams(module, program);
  program.def(nb::init<std::shared_ptr<Device>, int, int>())
      .def_prop_ro("capacity", &Program::capacity)
      .def("embed", [](Program& p, std::shared_ptr<Matrices> table, float scale,
                       Buffer out) { p.embed(table, scale, rows(p, out)); })
      .def("rms_norm", [](Program& p, Buffer x, Floats weight, float epsilon, int head_size,
                          Buffer out) { p.rms_norm(rows(p, x), weight, epsilon, head_size, rows(p, out)); })
      .def("layer_norm", [](Program& p, Buffer x, Floats weight, Floats bias, float epsilon,
                            Buffer out) { p.layer_norm(rows(p, x), weight, bias, epsilon, rows(p, out)); })
      .def("linear",
           [](Program& p, Buffer x, const std::vector<std::tuple<std::shared_ptr<Matrices>, Floats, Buffer>>& targets) {
             std::vector<Projection> projections;
             for (const auto& [weights, bias, out] : targets) projections.push_back({weights, bias, rows(p, out)});
             p.linear(rows(p, x), projections);
           })
      .def(
          "rope_angles",
          [](Program& p, Floats frequencies, float magnitude, Buffer out, int lag) {
            p.rope_angles(frequencies, magnitude, lag, rows(p, out));
          },
          "frequencies"_a, "magnitude"_a, "out"_a, "lag"_a = 0)
      .def("mrope_angles",
           [](Program& p, Buffer positions, Indices axes, Floats frequencies, float magnitude, Buffer out) {
             p.mrope_angles(rows(p, positions), axes, frequencies, magnitude, rows(p, out));
           })
      .def("rope",
           [](Program& p, Buffer x, Buffer angles, int head_size, int offset, bool interleaved, Buffer out) {
             p.rope(rows(p, x), rows(p, angles), head_size, offset, interleaved, rows(p, out));
           })
      .def("write_cache", [](Program& p, std::shared_ptr<KvCache> cache, Buffer keys,
                             Buffer values) { p.write_cache(cache, rows(p, keys), rows(p, values)); })
      .def(
          "attend",
          [](Program& p, std::shared_ptr<KvCache> cache, Buffer queries, float scale, Floats sinks, Buffer out,
             int longest_chunk, Buffer ends) {
            p.attend(cache, rows(p, queries), scale, sinks, rows(p, out), longest_chunk, optional_rows(p, ends));
          },
          "cache"_a, "queries"_a, "scale"_a, "sinks"_a, "out"_a, "longest_chunk"_a = INT32_MAX, "ends"_a = nb::none())
      .def("attend_expanded",
           [](Program& p, std::shared_ptr<KvCache> cache, std::shared_ptr<Matrices> keys,
              std::shared_ptr<Matrices> values, int longest_absorbed, Buffer queries, float scale, Buffer out) {
             p.attend_expanded(cache, {keys, values}, longest_absorbed, rows(p, queries), scale, rows(p, out));
           })
      .def("convolve", [](Program& p, std::shared_ptr<Convolution> convolution, Buffer x,
                          Buffer out) { p.convolve(convolution, rows(p, x), rows(p, out)); })
      .def("delta_rule",
           [](Program& p, std::shared_ptr<DeltaRule> rule, Buffer mixed, Buffer dt, Buffer beta, Buffer out) {
             p.delta_rule(rule, {rows(p, mixed), rows(p, dt), rows(p, beta)}, rows(p, out));
           })
      .def("gate", [](Program& p, Buffer x, Buffer gates, bool is_silu,
                      Buffer out) { p.gate(rows(p, x), rows(p, gates), is_silu, rows(p, out)); })
      .def("activate", [](Program& p, Buffer x, Function function, float inner, float outer,
                          Buffer out) { p.activate(rows(p, x), function, inner, outer, rows(p, out)); })
      .def("concatenate", [](Program& p, const std::vector<Buffer>& parts,
                             Buffer out) { p.concatenate(each_rows(p, parts), rows(p, out)); })
      .def(
          "route",
          [](Program& p, const RoutingRule& rule, Buffer logits, Buffers out, Buffer hashed) {
            p.route(rule, rows(p, logits), optional_rows(p, hashed), routing(p, out));
          },
          "rule"_a, "logits"_a, "out"_a, "hashed"_a = nb::none())
      .def("feed_forward", [](Program& p, const ExpertLayer& layer, Buffer x,
                              Buffer out) { p.experts(layer, rows(p, x), std::nullopt, rows(p, out)); })
      .def("experts", [](Program& p, const ExpertLayer& layer, Buffer x, Buffers chosen,
                         Buffer out) { p.experts(layer, rows(p, x), routing(p, chosen), rows(p, out)); })
      .def("routed_experts", [](Program& p, const ExpertLayer& layer, Buffer x, Buffers chosen,
                                Buffer out) { p.routed_experts(layer, rows(p, x), routing(p, chosen), rows(p, out)); })
      .def("count_routing", [](Program& p, Buffers chosen,
                               Buffer load) { p.count_routing(routing(p, chosen), flat_view<int64_t>(load)); })
      .def("submit", [](Program& p, std::shared_ptr<Channel> channel, int layer, Buffer x,
                        Buffers chosen) { p.submit(channel, layer, rows(p, x), routing(p, chosen)); })
      .def("wait", [](Program& p, std::shared_ptr<Channel> channel, Buffer out) { p.wait(channel, rows(p, out)); })
      .def("add", [](Program& p, Buffer x, Buffer y, float scale,
                     Buffer out) { p.add(rows(p, x), rows(p, y), scale, rows(p, out)); })
      .def("sum_parts",
           [](Program& p, Buffer x, Floats bias, Buffer out) { p.sum_parts(rows(p, x), bias, rows(p, out)); })
      .def("select_outputs",
           [](Program& p, Buffer x, Buffer out) { p.select_outputs(rows(p, x), view<float>(out, p.max_outputs())); })
      .def(
          "run", [](Program& p, const Batch& batch, const Indices& outputs) { p.run(batch, outputs); }, Unlocked())
      .def(
          "rerun_outputs", [](Program& p, const Indices& outputs) { p.rerun_outputs(outputs); }, Unlocked())
      .def("trace", [](Program& p, const Batch& batch, const Indices& outputs,
                       int threads) { return p.trace(batch, outputs, threads); })
      .def("finite_chunks", &Program::finite_chunks)
      .def("take_costs", &Program::take_costs);
}

}  // namespace kt
