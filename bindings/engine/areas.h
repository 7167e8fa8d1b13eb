#pragma once

#include "../common.h"

namespace noria::bindings {

void bind_model(nb::module_& module);
void bind_train(nb::module_& module);
void bind_serve(nb::module_& module);

}  // namespace noria::bindings
