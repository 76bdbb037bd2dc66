// What every file of bindings needs. All must see the same type casters.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <span>
#include <stdexcept>

#include "ops/rows.h"

namespace kt {

namespace nb = nanobind;
using namespace nb::literals;

template <class T>
using Array = nb::ndarray<T, nb::ndim<2>, nb::device::cpu>;
using Floats = std::vector<float>;
using Indices = std::vector<int32_t>;
using Unlocked = nb::call_guard<nb::gil_scoped_release>;

// A buffer as Python hands it over. Converting happens here, never in nanobind, which would make a copy.
template <class T>
RowsOf<T> view(nb::handle buffer, int capacity) {
  const auto array = nb::cast<Array<T>>(buffer, /*convert=*/false);
  if (array.shape(0) < size_t(capacity) || array.shape(1) == 0 || (array.shape(1) > 1 && array.stride(1) != 1) ||
      array.stride(0) < 0) {
    throw std::invalid_argument("a buffer has too few rows, or its rows are not contiguous");
  }
  return {array.data(), size_t(array.stride(0)), int(array.shape(1))};
}

template <class T>
std::span<T> flat_view(nb::handle buffer) {
  const auto array = nb::cast<nb::ndarray<T, nb::ndim<1>, nb::c_contig, nb::device::cpu>>(buffer, /*convert=*/false);
  return {array.data(), array.size()};
}

void bind_program(nb::module_& module);

}  // namespace kt
