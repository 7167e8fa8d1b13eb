#pragma once

#include <nanobind/stl/optional.h>

#include "noria/sync/weight_publisher.h"
#include "tensors.h"

namespace noria::bindings {

// Binds what the two publishers of full weights have in common. `Held` has one as its member `publisher`.
template <class Held>
nb::class_<Held> bind_publishing(nb::module_& module, const char* name) {
  using namespace nb::literals;
  nb::class_<Held> bound(module, name);
  bound.def(
           "begin_writes", [](Held& self) { self.publisher.begin_writes(); }, WithoutGil())
      .def(
          "write",
          [](Held& self, std::size_t tensor, const Array<std::uint8_t>& values) {
            self.publisher.write(tensor, 0, bytes_of(values));
          },
          "tensor"_a, "values"_a.noconvert(), WithoutGil())
      .def(
          "write_at",
          [](Held& self, std::size_t tensor, const Array<std::int64_t>& positions, const Array<std::uint8_t>& values) {
            self.publisher.write_at(tensor, {positions.data(), positions.size()}, bytes_of(values));
          },
          "tensor"_a, "positions"_a.noconvert(), "values"_a.noconvert(), WithoutGil())
      .def(
          "encoded", [](Held& self) { return self.publisher.encoded(); }, WithoutGil())
      .def(
          "flush", [](Held& self) { self.publisher.flush(); }, WithoutGil())
      .def_prop_ro("published", [](const Held& self) { return self.publisher.published(); })
      .def_prop_ro("inherited", [](const Held& self) { return self.publisher.inherited(); });
  return bound;
}

}  // namespace noria::bindings
