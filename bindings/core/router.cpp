#include "noria/router/router.h"

#include <nanobind/stl/chrono.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "areas.h"
#include "noria/router/access.h"

namespace noria::bindings {

void bind_router(nb::module_& module) {
  using router::Options;
  using router::Router;

  nb::class_<Options>(module, "RouterOptions")
      .def(nb::init<>())
      .def_rw("upstreams", &Options::upstreams)
      .def_rw("host", &Options::host)
      .def_rw("port", &Options::port)
      .def_rw("api_key", &Options::api_key)
      .def_rw("upstream_token", &Options::upstream_token)
      .def_rw("upstream_key", &Options::upstream_key)
      .def_rw("heartbeat_interval", &Options::heartbeat_interval)
      .def_rw("hf_token", &Options::hf_token)
      .def_rw("allowed_upstreams", &Options::allowed_upstreams)
      .def_rw("imbalance", &Options::imbalance)
      .def_rw("max_tracked_prompts", &Options::max_tracked_prompts)
      .def_rw("poll_interval", &Options::poll_interval)
      .def_rw("probe_timeout", &Options::probe_timeout)
      .def_rw("control_timeout", &Options::control_timeout)
      .def_rw("max_upstream_requests", &Options::max_upstream_requests)
      .def_rw("silence_timeout", &Options::silence_timeout)
      .def_rw("ejection_time", &Options::ejection_time)
      .def_rw("load_timeout", &Options::load_timeout)
      .def_rw("load_retry", &Options::load_retry)
      .def_rw("unload_wait", &Options::unload_wait)
      .def_rw("stats_interval", &Options::stats_interval)
      .def_rw("request_timeout", &Options::request_timeout)
      .def(
          "token_for",
          [](const Options& options, const std::string& url) {
            return router::token_for(options, net::Url::parse(url));
          },
          nb::arg("url"), "The bearer token that the router sends to a replica, or an empty string.");

  nb::class_<Router>(module, "Router", "Makes several replicas look like one vLLM server, on a thread of its own.")
      .def(nb::init<Options>(), nb::arg("options"))
      .def_prop_ro("url", &Router::url)
      .def("stop", &Router::stop, "Frees the port and cancels the open requests.");
}

}  // namespace noria::bindings
