#pragma once

#include <memory>

#include "areas.h"
#include "noria/serve/model_runner.h"
#include "noria/serve/options.h"

namespace noria::bindings {

// Around an object with the methods of noria.replica.runner.TransformersRunner. Each call takes the GIL for itself.
std::unique_ptr<serve::ModelRunner> make_python_runner(nb::handle runner, const serve::Options& options);

}  // namespace noria::bindings
