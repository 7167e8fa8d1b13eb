#include <nanobind/stl/string.h>
#include <spdlog/sinks/stdout_sinks.h>
#include <spdlog/spdlog.h>

#include "areas.h"
#include "noria/base/cores.h"
#include "noria/base/error.h"
#include "noria/base/parallel.h"

namespace noria::bindings {

void bind_base(nb::module_& module) {
  // The translator registered last is tried first, so the base class comes first.
  const nb::exception<Error> error(module, "Error");
  const nb::exception<BadInput> bad_input(module, "BadInput", error);
  const nb::exception<NotFound> not_found(module, "NotFound", error);
  const nb::exception<Corrupt> corrupt(module, "Corrupt", error);
  const nb::exception<Retryable> retryable(module, "Retryable", error);

  // Standard output belongs to the commands' results.
  spdlog::set_default_logger(spdlog::stderr_logger_mt("noria"));
  spdlog::set_pattern("%H:%M:%S.%e %l %v");
  module.def(
      "set_log_level", [](const std::string& level) { spdlog::set_level(spdlog::level::from_str(level)); },
      nb::arg("level"), "One of debug, info, warning, error and off.");
  module.def("available_cores", &available_cores, "Those that this process may use, within a container's quota.");
  module.def("set_thread_count", &set_thread_count, nb::arg("count"), "Threads for the core's parallel loops.");
}

}  // namespace noria::bindings
