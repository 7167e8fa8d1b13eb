#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "areas.h"
#include "noria/metrics/comparison.h"
#include "noria/metrics/diagnosis.h"
#include "noria/metrics/log.h"

namespace noria::bindings {
namespace {

using namespace metrics;

void bind_diagnosis(nb::module_& module) {
  nb::class_<Setup>(module, "RunSetup", "What is known of a run besides its log. NaN is not known.")
      .def(nb::init<>())
      .def_rw("replicas", &Setup::replicas)
      .def_rw("max_inflight", &Setup::max_inflight)
      .def_rw("queue_maxsize", &Setup::queue_maxsize)
      .def_rw("max_staleness", &Setup::max_staleness)
      .def_rw("weight_sync_steps", &Setup::weight_sync_steps)
      .def_rw("max_steps", &Setup::max_steps)
      .def_rw("samples_per_step", &Setup::samples_per_step)
      .def_rw("num_generations", &Setup::num_generations)
      .def_rw("token_budget", &Setup::token_budget)
      .def_rw("gradient_checkpointing", &Setup::gradient_checkpointing)
      .def_rw("save_steps", &Setup::save_steps)
      .def_rw("eval_steps", &Setup::eval_steps)
      .def_rw("replica_urls", &Setup::replica_urls)
      .def_rw("shared_device", &Setup::shared_device)
      .def_rw("inflight_setting", &Setup::inflight_setting);
  nb::class_<Advice>(module, "Advice")
      .def_ro("setting", &Advice::setting)
      .def_ro("value", &Advice::value)
      .def_ro("gain", &Advice::gain)
      .def_ro("at_most", &Advice::at_most)
      .def_prop_ro("next", [](const Advice& self) { return name(self.next); })
      .def_ro("text", &Advice::text);
  nb::class_<Phase>(module, "Phase")
      .def_prop_ro("bottleneck", [](const Phase& self) { return name(self.bottleneck); })
      .def_ro("first_step", &Phase::first_step)
      .def_ro("last_step", &Phase::last_step);
  nb::class_<Diagnosis>(module, "Diagnosis")
      .def_prop_ro("bottleneck", [](const Diagnosis& self) { return name(self.bottleneck); })
      .def_ro("summary", &Diagnosis::summary)
      .def_ro("phases", &Diagnosis::phases)
      .def_ro("evidence", &Diagnosis::evidence)
      .def_ro("advice", &Diagnosis::advice)
      .def_ro("missing", &Diagnosis::missing)
      .def_ro("figures", &Diagnosis::figures);
  module.def("diagnose", &diagnose, nb::arg("history"), nb::arg("setup"), nb::arg("earlier"), WithoutGil());
}

void bind_comparison(nb::module_& module) {
  nb::class_<Run>(module, "ComparedRun")
      .def(nb::init<std::string, History, Setup, double, decltype(Run::recipe)>(), nb::arg("name"), nb::arg("history"),
           nb::arg("setup"), nb::arg("trainer_devices"), nb::arg("recipe"));
  nb::class_<Comparison>(module, "Comparison")
      .def_ro("runs", &Comparison::runs)
      .def_ro("target_reward", &Comparison::target_reward)
      .def_ro("like_for_like", &Comparison::like_for_like)
      .def_ro("findings", &Comparison::findings)
      .def_ro("differences", &Comparison::differences);
  module.def(
      "compare",
      [](const std::vector<Run>& runs, double trainer_price, double replica_price, double target_reward) {
        return compare(runs, {trainer_price, replica_price}, target_reward);
      },
      nb::arg("runs"), nb::arg("trainer_price"), nb::arg("replica_price"), nb::arg("target_reward"),
      "NaN leaves out the costs, or takes the lowest final reward as the target.");
}

}  // namespace

void bind_metrics(nb::module_& module) {
  bind_diagnosis(module);
  bind_comparison(module);
  nb::class_<metrics::Log>(module, "MetricsLog", "Appends to a metrics.jsonl, one flat object a line.")
      .def(nb::init<std::filesystem::path>(), nb::arg("path"),
           nb::sig("def __init__(self, path: str | os.PathLike[str]) -> None"))
      .def("append", &metrics::Log::append, nb::arg("step"), nb::arg("record"), WithoutGil(),
           "Writes and flushes one line. Values that are not finite are left out.");
}

}  // namespace noria::bindings
