#include "noria/router/router.h"

#include <nanobind/stl/chrono.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "areas.h"

namespace noria::bindings {

void bind_router(nb::module_& module) {
  using router::Options;
  using router::Router;

  nb::class_<Options>(module, "RouterOptions")
      .def(nb::init<>())
      .def_rw("upstreams", &Options::upstreams)
      .def_rw("host", &Options::host)
      .def_rw("port", &Options::port)
      .def_rw("imbalance", &Options::imbalance)
      .def_rw("max_tracked_prompts", &Options::max_tracked_prompts)
      .def_rw("poll_interval", &Options::poll_interval)
      .def_rw("probe_timeout", &Options::probe_timeout)
      .def_rw("control_timeout", &Options::control_timeout)
      .def_rw("request_timeout", &Options::request_timeout);

  nb::class_<Router>(module, "Router", "Makes several replicas look like one vLLM server, on a thread of its own.")
      .def(nb::init<Options>(), nb::arg("options"))
      .def_prop_ro("url", &Router::url)
      .def("stop", &Router::stop, "Frees the port and cancels the open requests.");
}

}  // namespace noria::bindings
