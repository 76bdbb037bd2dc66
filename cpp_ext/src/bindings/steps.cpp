// Recording and running a step, from Python.
#include "bindings/common.h"
#include "program.h"

namespace kt {
namespace {

using ChunkFields = std::tuple<Indices, int, decltype(Chunk::tables), decltype(Chunk::kept_states)>;

Rows rows(const Program& program, nb::handle buffer) { return view<float>(buffer, program.capacity()); }

Routing routing(const Program& program, const std::pair<nb::handle, nb::handle>& buffers) {
  return {view<int32_t>(buffers.first, program.capacity()), rows(program, buffers.second)};
}

Batch make_batch(std::vector<ChunkFields> chunks) {
  Batch batch;
  for (auto& [tokens, start, tables, kept] : chunks) batch.append(tokens, {start, std::move(tables), std::move(kept)});
  return batch;
}

}  // namespace

void bind_program(nb::module_& module) {
  using Buffer = nb::handle;
  using Buffers = std::pair<Buffer, Buffer>;
  nb::class_<Costs>(module, "Costs")
      .def_ro("attention_seconds", &Costs::attention_seconds)
      .def_ro("expert_seconds", &Costs::expert_seconds)
      .def_ro("hand_off_seconds", &Costs::hand_off_seconds)
      .def_ro("expert_bytes", &Costs::expert_bytes);
  nb::class_<RoutingRule>(module, "RoutingRule").def(nb::init<bool, bool, float, int, int, int, Floats>());
  nb::class_<Batch>(module, "Batch").def("__init__", [](Batch* self, std::vector<ChunkFields> chunks) {
    new (self) Batch(make_batch(std::move(chunks)));
  });

  nb::class_<Program>(module, "Program")
      .def(nb::init<std::shared_ptr<Device>, int, int>())
      .def_prop_ro("capacity", &Program::capacity)
      .def("embed", [](Program& p, std::shared_ptr<Matrices> table, float scale,
                       Buffer out) { p.embed(table, scale, rows(p, out)); })
      .def("rms_norm", [](Program& p, Buffer x, Floats weight, float epsilon, int head_size,
                          Buffer out) { p.rms_norm(rows(p, x), weight, epsilon, head_size, rows(p, out)); })
      .def("linear",
           [](Program& p, Buffer x, const std::vector<std::tuple<std::shared_ptr<Matrices>, Floats, Buffer>>& targets) {
             std::vector<Projection> projections;
             for (const auto& [weights, bias, out] : targets) projections.push_back({weights, bias, rows(p, out)});
             p.linear(rows(p, x), projections);
           })
      .def("rope_angles", [](Program& p, Floats frequencies, float magnitude,
                             Buffer out) { p.rope_angles(frequencies, magnitude, rows(p, out)); })
      .def("rope",
           [](Program& p, Buffer x, Buffer angles, int head_size, int offset, bool interleaved, Buffer out) {
             p.rope(rows(p, x), rows(p, angles), head_size, offset, interleaved, rows(p, out));
           })
      .def("write_cache", [](Program& p, std::shared_ptr<KvCache> cache, Buffer keys,
                             Buffer values) { p.write_cache(cache, rows(p, keys), rows(p, values)); })
      .def("attend", [](Program& p, std::shared_ptr<KvCache> cache, Buffer queries, float scale, Floats sinks,
                        Buffer out) { p.attend(cache, rows(p, queries), scale, sinks, rows(p, out)); })
      .def("convolve", [](Program& p, std::shared_ptr<Convolution> convolution, Buffer x,
                          Buffer out) { p.convolve(convolution, rows(p, x), rows(p, out)); })
      .def("delta_rule",
           [](Program& p, std::shared_ptr<DeltaRule> rule, Buffer mixed, Buffer dt, Buffer beta, Buffer out) {
             p.delta_rule(rule, {rows(p, mixed), rows(p, dt), rows(p, beta)}, rows(p, out));
           })
      .def("gate", [](Program& p, Buffer x, Buffer gates, bool is_silu,
                      Buffer out) { p.gate(rows(p, x), rows(p, gates), is_silu, rows(p, out)); })
      .def("route", [](Program& p, const RoutingRule& rule, Buffer logits,
                       Buffers out) { p.route(rule, rows(p, logits), routing(p, out)); })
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
      .def("select_outputs",
           [](Program& p, Buffer x, Buffer out) { p.select_outputs(rows(p, x), view<float>(out, p.max_outputs())); })
      .def(
          "run", [](Program& p, const Batch& batch, const Indices& outputs) { p.run(batch, outputs); }, Unlocked())
      .def(
          "rerun_outputs", [](Program& p, const Indices& outputs) { p.rerun_outputs(outputs); }, Unlocked())
      .def("finite_chunks", &Program::finite_chunks)
      .def("take_costs", &Program::take_costs);
}

}  // namespace kt
