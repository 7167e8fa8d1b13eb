#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>

#include "noria/weights/delta.h"
#include "noria/weights/delta_files.h"
#include "noria/weights/patch.h"
#include "noria/weights/scratch_weights.h"
#include "tensors.h"

namespace noria::bindings {
namespace {

using namespace nb::literals;

struct HeldWeights {
  explicit HeldWeights(const std::vector<PythonTensor>& tensors) : tensors(tensors), live(views_of(tensors)) {}
  std::vector<PythonTensor> tensors;
  LiveWeights live;
};

std::optional<std::string> hex(const std::optional<Hash>& hash) {
  return hash ? std::optional(hash->hex()) : std::nullopt;
}

void bind_files(nb::module_& module) {
  nb::enum_<DeltaFormat>(module, "DeltaFormat").value("noria", DeltaFormat::kNoria).value("trl", DeltaFormat::kTrl);
  nb::class_<DeltaSummary>(module, "DeltaSummary")
      .def_ro("format", &DeltaSummary::format)
      .def_ro("format_version", &DeltaSummary::format_version)
      .def_ro("bytes", &DeltaSummary::bytes)
      .def_ro("changed", &DeltaSummary::changed)
      .def_ro("elements", &DeltaSummary::elements)
      .def_prop_ro("base_hash", [](const DeltaSummary& self) { return hex(self.base_hash); })
      .def_prop_ro("result_hash", [](const DeltaSummary& self) { return hex(self.result_hash); });
  module.def("diff_checkpoints", &diff_checkpoints, "before"_a, "after"_a, "output"_a, "format"_a, WithoutGil());
  module.def("apply_delta", &apply_delta, "before"_a, "delta"_a, "output"_a, WithoutGil());
  module.def("inspect_delta", &inspect_delta, "delta"_a, WithoutGil());
}

// The codec on tensors in memory, step by step, for the benchmark.
void bind_codec(nb::module_& module) {
  nb::class_<Delta>(module, "Delta")
      .def_prop_ro("size", [](const Delta& self) { return self.bytes().size(); })
      .def_prop_ro("changed", [](const Delta& self) { return self.header().changed; });
  nb::class_<Patch>(module, "Patch").def("commit", &Patch::commit, WithoutGil());
  nb::class_<HeldWeights>(module, "Weights")
      .def(nb::init<const std::vector<PythonTensor>&>(), "tensors"_a.noconvert())
      .def(
          "hash", [](const HeldWeights& self) { return self.live.hash().hex(); }, WithoutGil())
      .def(
          "delta_to",
          [](const HeldWeights& self, const HeldWeights& after) { return Delta::between(self.live, after.live); },
          "after"_a, WithoutGil())
      .def(
          "stage",
          [](const HeldWeights& self, const Delta& delta) {
            return Patch::stage(self.live, self.live, {&delta, 1}, delta.header().result_hash);
          },
          "delta"_a, nb::keep_alive<0, 1>(), WithoutGil());
}

std::vector<PythonTensor> scratch_tensors(ScratchWeights& self) {
  std::vector<PythonTensor> tensors;
  for (const MutableTensorView& view : self.tensors()) {
    tensors.emplace_back(view.name, dtype_name(view.dtype), view.shape,
                         Array<std::uint8_t>(view.data.data(), {view.data.size()}, nb::find(self)));
  }
  return tensors;
}

}  // namespace

void bind_weights(nb::module_& module) {
  bind_files(module);
  bind_codec(module);
  nb::class_<ScratchWeights>(module, "ScratchWeights", "A writable copy of tensors in a scratch file.")
      .def(nb::init<>())
      .def(
          "add",
          [](ScratchWeights& self, const PythonTensor& tensor) {
            const MutableTensorView view = view_of(tensor);
            self.add({view, view.data});
          },
          "tensor"_a.noconvert(), WithoutGil())
      .def("tensors", &scratch_tensors);
}

}  // namespace noria::bindings
