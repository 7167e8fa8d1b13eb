#pragma once

#include <nanobind/nanobind.h>

namespace noria::bindings {

namespace nb = nanobind;

void bind_model(nb::module_& module);
void bind_train(nb::module_& module);
void bind_serve(nb::module_& module);

}  // namespace noria::bindings
