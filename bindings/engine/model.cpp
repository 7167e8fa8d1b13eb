#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <numeric>

#include "areas.h"
#include "arrays.h"
#include "noria/model/cuda/runtime.h"
#include "noria/model/fused/trust.h"
#include "noria/model/memory.h"
#include "noria/model/pass.h"
#include "noria/model/peft.h"
#include "noria/model/process.h"

namespace noria::bindings {
namespace {

using namespace nb::literals;

Array logits(const model::Model& model, const Tokens& tokens) {
  Layout layout{tokens, {{0, std::ssize(tokens), std::vector<std::int64_t>(tokens.size())}}};
  std::iota(layout.spans[0].slots.begin(), layout.spans[0].slots.end(), 0);
  model::Arena arena(model.device());
  model::Pass pass(model, pass_inputs(model, layout, {}, {layout.spans[0].slots, {}}, model::Attention::Use::kScoring),
                   arena);
  return to_array(model::Head(model, pass.forward(model::Pass::Keep::kNothing), {}, arena).logits());
}

std::map<std::string, std::string> objections(const model::Model& model) {
  std::map<std::string, std::string> named;
  if (model.fused() == nullptr) return named;
  const model::Objections& all = model::objections_to_kernels(*dense_shape(model.config()), model.device());
  for (std::size_t i = 0; i < all.size(); ++i) named.emplace(model::kFusionNames[i], all[i]);
  return named;
}

std::map<std::string, std::pair<std::int64_t, std::int64_t>> take_emulated_work() {
  std::map<std::string, std::pair<std::int64_t, std::int64_t>> named;
  for (const auto& [name, work] : model::cuda::take_emulated_work()) named[name] = {work.launches, work.bytes};
  return named;
}

}  // namespace

void bind_model(nb::module_& module) {
  module.def("set_up_process", &model::set_up_process, "threads"_a);
  module.def("has_cuda_kernels", &model::cuda::is_built);
  module.def("take_emulated_work", &take_emulated_work,
             "The launches and bytes of each kernel that this thread has emulated since its last call.");

  nb::class_<model::Config>(module, "ModelConfig")
      .def_ro("vocab_size", &model::Config::vocab_size)
      .def_ro("max_positions", &model::Config::max_positions)
      .def_prop_ro("linear_layers", &model::linear_names, "Those that an adapter may cover, by transformers' names.")
      .def_prop_ro("has_cuda_path", [](const model::Config& config) { return dense_shape(config).has_value(); });
  module.def("read_model_config", &model::read_config, "folder"_a);
  module.def(
      "check_plain_lora",
      [](const std::filesystem::path& folder, const model::Config& config) {
        model::check_plain_lora(model::read_peft_folder(folder), config);
      },
      "folder"_a, "config"_a);
  nb::class_<model::Memory>(module, "Memory", "In bytes. A CPU's are within the limits of the process's cgroups.")
      .def_ro("peak", &model::Memory::peak)
      .def_ro("free", &model::Memory::free)
      .def_ro("total", &model::Memory::total);
  module.def(
      "memory_of", [](const std::string& device) { return model::memory_of(model::usable_device(device)); },
      "device"_a);

  nb::class_<model::Model>(module, "Model")
      .def(nb::init<const std::filesystem::path&, const model::ModelOptions&>(), "folder"_a, "options"_a, WithoutGil())
      .def_prop_ro("kernels", &objections,
                   "Why each CUDA kernel is not used, or an empty string. There are none on a CPU or in fp32.")
      .def_prop_ro("slot_bytes", &model::Cache::slot_bytes)
      .def_prop_ro("cell_bytes", &model::Cache::cell_bytes)
      .def("logits", &logits, "tokens"_a,
           "The logits after each token of one sequence, for checks against a reference.");
}

}  // namespace noria::bindings
