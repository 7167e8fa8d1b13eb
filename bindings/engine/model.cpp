#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <numeric>

#include "areas.h"
#include "arrays.h"
#include "noria/model/pass.h"
#include "noria/model/process.h"

namespace noria::bindings {
namespace {

using namespace nb::literals;

Array logits(const model::Model& model, const Tokens& tokens) {
  model::Layout layout{tokens, {{0, std::ssize(tokens), std::vector<std::int64_t>(tokens.size())}}};
  std::iota(layout.spans[0].slots.begin(), layout.spans[0].slots.end(), 0);
  model::Arena arena(model.device());
  model::Pass pass(model, layout, {}, {layout.spans[0].slots, {}}, arena);
  return to_array(model::Head(model, pass.forward(model::Pass::Keep::kNothing), {}, arena).logits());
}

}  // namespace

void bind_model(nb::module_& module) {
  module.def("set_up_process", &model::set_up_process, "threads"_a);

  nb::class_<model::Config>(module, "ModelConfig")
      .def_ro("vocab_size", &model::Config::vocab_size)
      .def_ro("max_positions", &model::Config::max_positions);
  module.def("read_model_config", &model::read_config, "folder"_a);

  nb::class_<model::Model>(module, "Model")
      .def(nb::init<const std::filesystem::path&, const model::ModelOptions&>(), "folder"_a, "options"_a)
      .def("logits", &logits, "tokens"_a,
           "The logits after each token of one sequence, for checks against a reference.");
}

}  // namespace noria::bindings
