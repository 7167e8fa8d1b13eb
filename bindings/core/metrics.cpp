#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>

#include "areas.h"
#include "noria/metrics/log.h"

namespace noria::bindings {

void bind_metrics(nb::module_& module) {
  nb::class_<metrics::Log>(module, "MetricsLog", "Appends to a metrics.jsonl, one flat object a line.")
      .def(nb::init<std::filesystem::path>(), nb::arg("path"),
           nb::sig("def __init__(self, path: str | os.PathLike[str]) -> None"))
      .def("append", &metrics::Log::append, nb::arg("step"), nb::arg("record"),
           nb::call_guard<nb::gil_scoped_release>(),
           "Writes and flushes one line. Values that are not finite are left out.");
}

}  // namespace noria::bindings
