#pragma once

#include <filesystem>
#include <memory>

#include "noria/serve/model_runner.h"
#include "noria/serve/options.h"

namespace noria::serve {

// The built-in engine, on Noria's own decoder. Throws BadInput or Corrupt for the model or the options.
std::unique_ptr<ModelRunner> make_native_runner(const std::filesystem::path& folder, const Options& options);

}  // namespace noria::serve
