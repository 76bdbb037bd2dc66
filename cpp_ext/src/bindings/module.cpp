// The Python face of the core. _native.pyi documents it.
#include <string>

#include "bindings/common.h"
#include "program.h"
#include "self_check.h"
#include "weights/grids.h"
#include "weights/repacking.h"
#include "weights/unpacking.h"

namespace kt {
namespace {

// An array over the channel's memory, which keeps the channel alive.
template <class T>
nb::ndarray<nb::numpy, T> shared_array(Channel& channel, T* data, std::initializer_list<size_t> shape) {
  return {data, shape, nb::find(channel)};
}

template <class T>
nb::ndarray<nb::numpy, T> shared_rows(Channel& channel, RowsOf<T> rows) {
  return shared_array(channel, rows.data, {size_t(channel.shape.capacity), rows.stride});
}

int find_format(std::string_view name) {
  const int index = format_index(name);
  if (index < 0) throw std::invalid_argument("there are no kernels for " + std::string(name));
  return index;
}

Floats copy_floats(nb::handle buffer) {
  const auto values = flat_view<const float>(buffer);
  return {values.begin(), values.end()};
}

Planes::Plane view_plane(nb::handle buffer) { return {view<const uint8_t>(buffer, 1), int(nb::len(buffer))}; }

void bind_planes(nb::module_& module) {
  nb::class_<Planes>(module, "Planes")
      .def(
          "__init__",
          [](Planes* self, std::string_view format, std::tuple<int, int, int> rows, std::pair<int, int> columns,
             nb::handle codes, nb::handle scales, std::pair<int, int> tile, float row_scale) {
            const auto [first_row, row_step, row_count] = rows;
            new (self) Planes(find_format(format), {first_row, row_step, row_count, columns.first, columns.second},
                              view_plane(codes), scales.is_none() ? std::nullopt : std::optional(view_plane(scales)),
                              {tile.first, tile.second}, row_scale);
          },
          "format"_a, "rows"_a, "columns"_a, "codes"_a, "scales"_a.none(), "tile"_a, "row_scale"_a,
          nb::keep_alive<1, 5>(), nb::keep_alive<1, 6>())
      .def("join", [](const Planes& self, nb::handle out) {
        const auto bytes = std::as_writable_bytes(flat_view<uint8_t>(out));
        if (bytes.size() != self.rows() * self.row_bytes())
          throw std::invalid_argument("the buffer has the wrong size");
        nb::gil_scoped_release unlocked;
        for (int row = 0; row < self.rows(); ++row) self.join_row(row, bytes.data() + row * self.row_bytes());
      });
}

Unpacking check_unpacking(const Matrices& matrices, std::vector<int> which, nb::handle out) {
  const auto array = nb::cast<nb::ndarray<uint8_t, nb::ndim<3>, nb::device::cpu>>(out, /*convert=*/false);
  const size_t width = array.shape(2);
  if (!matrices.is_loaded() || array.shape(0) != which.size() || array.shape(1) != size_t(matrices.rows()) ||
      (width != matrices.row_bytes() && width != matrices.format().blocks_bytes(matrices.columns())) ||
      array.stride(0) < 0 || array.stride(1) < 0 || array.stride(2) != 1) {
    throw std::invalid_argument("the matrices are not loaded, or the buffer does not have their shape");
  }
  const RowTarget first{reinterpret_cast<std::byte*>(array.data()), size_t(array.stride(1)), width};
  return {&matrices, std::move(which), first, size_t(array.stride(0))};
}

void bind_unpacking(nb::module_& module) {
  using Part = std::tuple<const Matrices*, std::vector<int>, nb::object>;
  module.def(
      "unpack",
      [](Device& device, const std::vector<Part>& parts, bool caller_helps) {
        std::vector<Unpacking> checked;
        for (const auto& [matrices, which, out] : parts) {
          if (!matrices) throw std::invalid_argument("a part has no matrices");
          checked.push_back(check_unpacking(*matrices, which, out));
        }
        nb::gil_scoped_release unlocked;
        unpack(device, checked, caller_helps);
      },
      "device"_a, "parts"_a, nb::kw_only(), "caller_helps"_a);
}

FileRows view_rows(const Matrices& matrices, nb::handle source, int rows) {
  const auto bytes = view<const uint8_t>(source, rows);
  if (size_t(bytes.width) != matrices.row_bytes()) throw std::invalid_argument("the rows have the wrong length");
  return {reinterpret_cast<const std::byte*>(bytes.data), bytes.stride};
}

void load_parts(Device& device, const std::vector<std::tuple<Matrices*, int, int, nb::object>>& parts) {
  std::vector<Repacking> checked;
  for (const auto& [matrices, matrix, first_row, source] : parts) {
    if (!matrices) throw std::invalid_argument("a part has no matrices");
    if (nb::isinstance<Planes>(source)) {
      const auto& planes = nb::cast<const Planes&>(source);
      checked.push_back({matrices, matrix, first_row, planes.rows(), planes});
    } else {
      const int rows = nb::len(source);
      checked.push_back({matrices, matrix, first_row, rows, view_rows(*matrices, source, rows)});
    }
  }
  nb::gil_scoped_release unlocked;
  repack(device, checked);
}

void bind_weights(nb::module_& module) {
  module.def("set_grid", [](std::string_view format, const std::vector<uint16_t>& entries) {
    set_grid(find_format(format), entries);
  });

  nb::class_<Matrices>(module, "Matrices")
      .def("__init__",
           [](Matrices* self, Device& device, std::string_view format, int count, int rows, int columns,
              bool resident) { new (self) Matrices(device, find_format(format), count, rows, columns, resident); })
      .def_static("load_parts", load_parts)
      .def("load_planes", nb::overload_cast<Device&, int, const Planes&>(&Matrices::load), Unlocked())
      .def("load", [](Matrices& self, Device& device, int matrix, nb::handle source) {
        const FileRows rows = view_rows(self, source, self.rows());
        nb::gil_scoped_release unlocked;
        self.load(device, matrix, rows);
      });

  using Weights = std::shared_ptr<Matrices>;
  nb::class_<ExpertLayer>(module, "ExpertLayer")
      .def(
          "__init__",
          [](ExpertLayer* self, Weights gate, Weights up, Weights down, int first_expert,
             const std::vector<nb::handle>& biases, std::optional<std::pair<float, float>> clamp, float up_offset,
             bool is_gelu, int expert_step) {
            if (first_expert < 0 || expert_step < 1) throw std::invalid_argument("experts are numbered from zero up");
            ExpertLayer layer{gate, up, down, first_expert};
            if (!biases.empty()) {
              layer.biases = std::make_shared<ExpertBiases>(
                  ExpertBiases{copy_floats(biases.at(0)), copy_floats(biases.at(1)), copy_floats(biases.at(2))});
            }
            if (clamp) layer.clamp = {clamp->first, clamp->second, up_offset};
            layer.is_gelu = is_gelu;
            layer.expert_step = expert_step;
            check_expert_layer(layer, gate->columns());
            new (self) ExpertLayer(layer);
          },
          "gate"_a, "up"_a, "down"_a, "first_expert"_a, "biases"_a = nb::tuple(), "clamp"_a = nb::none(),
          "up_offset"_a = 1.0f, "is_gelu"_a = false, "expert_step"_a = 1);
}

void check_stacks(const std::vector<ExpertLayer>& stacks, int hidden_size) {
  const auto formats = [](const ExpertLayer& stack) {
    return std::tuple(&stack.gate->format(), &stack.up->format(), &stack.down->format());
  };
  for (const ExpertLayer& stack : stacks) {
    check_expert_layer(stack, hidden_size);
    if (formats(stack) != formats(stacks[0])) throw std::invalid_argument("a layer's stacks differ in format");
  }
}

void bind_channel(nb::module_& module) {
  nb::exception<WorkerLost>(module, "WorkerLost");
  nb::class_<ChannelShape>(module, "ChannelShape")
      .def(nb::init<int, int, int, int>())
      .def_prop_ro("size_in_bytes", &Channel::size_in_bytes);
  module.attr("SUBMIT_FUNCTION") = reinterpret_cast<uintptr_t>(&kt_channel_submit);
  module.attr("WAIT_FUNCTION") = reinterpret_cast<uintptr_t>(&kt_channel_wait);
  constexpr auto kShared = nb::rv_policy::reference;
  nb::class_<Channel>(module, "Channel")
      .def(nb::init<int, const ChannelShape&, std::vector<int>>())
      .def("call",
           [](Channel& self, int layer, int rows) { return reinterpret_cast<uintptr_t>(self.call(layer, rows)); })
      .def_prop_ro("failure", &Channel::failure)
      .def_prop_ro(
          "memory",
          [](Channel& self) {
            return shared_array(self, reinterpret_cast<uint8_t*>(self.memory().data()), {self.memory().size()});
          },
          kShared)
      .def_prop_ro(
          "inputs", [](Channel& self) { return shared_rows(self, self.inputs()); }, kShared)
      .def_prop_ro(
          "experts", [](Channel& self) { return shared_rows(self, self.routing().experts); }, kShared)
      .def_prop_ro(
          "weights", [](Channel& self) { return shared_rows(self, self.routing().weights); }, kShared)
      .def_prop_ro(
          "sums",
          [](Channel& self) {
            const Rows first = self.sums(0);
            return shared_array(self, first.data,
                                {size_t(self.shape.workers), size_t(self.shape.capacity), first.stride});
          },
          kShared)
      .def(
          "flags",
          [](Channel& self) {
            const auto [submitted, job, lost, finished] = self.flags();
            return std::tuple(shared_array(self, submitted, {1}), shared_array(self, job, {2}),
                              shared_array(self, lost, {1}),
                              shared_array(self, finished.data, {size_t(self.shape.workers), finished.stride}));
          },
          kShared)
      .def("take_turns", &Channel::take_turns)
      .def("expect_jobs", &Channel::expect_jobs)
      .def("take_costs", &Channel::take_costs)
      .def("serve",
           [](Channel& self, Device& device, int worker, const std::map<int, std::vector<ExpertLayer>>& layers) {
             if (worker < 0 || worker >= self.shape.workers)
               throw std::invalid_argument("the channel has no such worker");
             for (const auto& [_, stacks] : layers) check_stacks(stacks, self.shape.hidden_size);
             nb::gil_scoped_release unlocked;
             return self.serve(device, worker, layers);
           });
}

KvType kv_type(int code_bytes) {
  if (code_bytes < 0 || code_bytes > 2) throw std::invalid_argument("a cache's codes are of one or two bytes");
  return std::array{KvType::kFloat16, KvType::kInt8, KvType::kInt16}[code_bytes];
}

void bind_cache(nb::module_& module) {
  nb::class_<LayerPages>(module, "LayerPages");
  nb::class_<KvCache, LayerPages>(module, "KvCache")
      .def("__init__", [](KvCache* self, int group, int pages, int heads, int key_size, int value_size, bool latent,
                          int code_bytes, int window) {
        new (self) KvCache(group, pages, heads, {kv_type(code_bytes), key_size, value_size, latent}, window);
      });
  nb::class_<SparseShape>(module, "SparseShape").def(nb::init<int, int, int, bool, int, int, int>());
  nb::class_<SparseCache, LayerPages>(module, "SparseCache")
      .def("__init__", [](SparseCache* self, int group, int pages, SparseShape shape, int code_bytes) {
        new (self) SparseCache(group, pages, shape, kv_type(code_bytes));
      });
  nb::class_<Convolution, LayerPages>(module, "Convolution").def(nb::init<int, int, int, Floats>());
  nb::class_<DeltaShape>(module, "DeltaShape").def(nb::init<int, int, int, int, bool>());
  nb::class_<DeltaRule, LayerPages>(module, "DeltaRule")
      .def(nb::init<int, int, DeltaShape, Floats, Floats, std::optional<float>>(), "group"_a, "slots"_a, "shape"_a,
           "decay_rates"_a, "dt_bias"_a, "decay_floor"_a = nb::none());
  nb::class_<Pages>(module, "Pages")
      .def(nb::init<std::vector<std::shared_ptr<LayerPages>>>())
      .def_prop_ro("nbytes", &Pages::page_bytes)
      .def("read",
           [](const Pages& self, int page, nb::handle out) {
             const auto bytes = std::as_writable_bytes(flat_view<uint8_t>(out));
             nb::gil_scoped_release unlocked;
             self.read(page, bytes);
           })
      .def("write", [](const Pages& self, int page, nb::handle source) {
        const auto bytes = std::as_bytes(flat_view<const uint8_t>(source));
        nb::gil_scoped_release unlocked;
        self.write(page, bytes);
      });
}

}  // namespace
}  // namespace kt

NB_MODULE(_native, module) {
  using namespace kt;
  nb::set_leak_warnings(false);  // daemons exit with their weights loaded
  module.attr("PAGE_SIZE") = kPageSize;
  module.def("instruction_sets", [] {
    std::vector<std::string_view> names;
    for (const Kernels* kernels : supported_kernels()) names.push_back(kernels->name);
    return names;
  });
  module.def("find_disagreement", [](std::string_view name) { return find_disagreement(find_kernels(name)); });
  module.def("interleave_memory", [](const std::vector<int>& nodes) { interleave_memory(nodes); });
  module.def("nodes_of_pages",
             [](const std::vector<int>& thread_nodes, size_t bytes) { return nodes_of_pages(thread_nodes, bytes, 0); });
  nb::class_<Device>(module, "Device")
      .def("__init__",
           [](Device* self, int threads, std::string_view name) { new (self) Device(threads, find_kernels(name)); })
      .def("pin", [](Device& self, const std::vector<int>& cpus) { self.pool.pin(cpus); })
      .def("bind_weights", [](Device& self, std::vector<int> nodes) { self.arena.binder.set_nodes(std::move(nodes)); })
      .def("relax_binding", [](Device& self, int node) { self.arena.binder.relax(node); })
      .def("measure_read_bandwidth", measure_read_bandwidth, Unlocked());
  bind_planes(module);
  bind_weights(module);
  bind_unpacking(module);
  bind_channel(module);
  bind_cache(module);
  bind_program(module);
}
