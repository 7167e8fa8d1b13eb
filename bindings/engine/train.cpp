#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include "areas.h"
#include "arrays.h"
#include "noria/train/native_learner.h"

namespace noria::bindings {
namespace {

using namespace nb::literals;
using train::NativeLearner;

std::map<std::string, Array> gradients(const NativeLearner& learner) {
  std::map<std::string, Array> arrays;
  for (const train::Trained& tensor : learner.trainables().tensors) {
    arrays[tensor.name] = to_array(tensor.as_stored(tensor.grad));
  }
  return arrays;
}

}  // namespace

void bind_train(nb::module_& module) {
  using Folder = NativeLearner::Folder;
  nb::class_<NativeLearner, run::Learner>(module, "NativeLearner")
      .def(nb::init<const std::filesystem::path&, train::TrainerOptions, const Folder&, const Folder&,
                    const std::string&>(),
           "folder"_a, "options"_a, "adapter"_a = nb::none(), "reference"_a = nb::none(), "process_group"_a = "",
           WithoutGil())
      .def("assist", &NativeLearner::assist, WithoutGil())
      .def("dismiss", &NativeLearner::dismiss, WithoutGil())
      .def("gradients", &gradients, "For checks against a reference.");
}

}  // namespace noria::bindings
