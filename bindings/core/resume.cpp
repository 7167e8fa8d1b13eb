#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/set.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "areas.h"
#include "noria/base/files.h"
#include "noria/resume/checkpoint_writer.h"
#include "noria/weights/checkpoint.h"
#include "noria/weights/weights.h"

namespace noria::bindings {
namespace {

using namespace nb::literals;
using namespace resume;
using Path = std::filesystem::path;

void bind_lease(nb::module_& module) {
  nb::class_<LeaseRequest>(module, "LeaseRequest")
      .def(nb::init<>())
      .def_rw("resume", &LeaseRequest::resume)
      .def_rw("run_id", &LeaseRequest::run_id)
      .def_rw("identity", &LeaseRequest::identity)
      .def_rw("max_staleness", &LeaseRequest::max_staleness);
  nb::class_<Lease>(module, "Lease")
      .def(nb::init<std::shared_ptr<Bucket>, const LeaseRequest&>(), "bucket"_a, "request"_a, WithoutGil())
      .def_static("check_request", &Lease::check_request, "bucket"_a, "request"_a, WithoutGil())
      .def_prop_ro("run_id", &Lease::run_id)
      .def_prop_ro("generation", &Lease::generation)
      .def_prop_ro("lost", &Lease::lost)
      .def("discard_run", &Lease::discard_run, WithoutGil());
  module.def(
      "weights_hash", [](const Path& folder) { return Weights(Checkpoint::open(folder).tensors()).hash().hex(); },
      "folder"_a, WithoutGil());
}

std::vector<Path> write_logs(const Snapshot& snapshot, const Path& folder) {
  std::vector<Path> written;
  for (const auto& [file, content] : snapshot.files) {
    if (file != kStateFile) write_file(written.emplace_back(folder / file), text_of(content.bytes));
  }
  return written;
}

void bind_checkpoints(nb::module_& module) {
  nb::class_<CheckpointOptions>(module, "CheckpointOptions")
      .def(nb::init<>())
      .def_rw("save_steps", &CheckpointOptions::save_steps)
      .def_rw("save_total_limit", &CheckpointOptions::save_total_limit)
      .def_rw("logs", &CheckpointOptions::logs);
  nb::class_<PromptLedger>(module, "PromptLedger")
      .def_ro("next", &PromptLedger::next)
      .def_ro("open", &PromptLedger::open);
  nb::class_<Snapshot>(module, "Snapshot")
      .def_prop_ro("step", [](const Snapshot& self) { return self.progress.step; })
      .def("write_logs", &write_logs, "folder"_a, WithoutGil());
  nb::class_<CheckpointId>(module, "CheckpointId").def_ro("step", &CheckpointId::step);
  module.def("list_checkpoints", &list_checkpoints, "bucket"_a, WithoutGil());
  module.def("read_checkpoint", &read_checkpoint, "bucket"_a, "id"_a, "with_state"_a = true, WithoutGil());
  module.def("read_newest_checkpoint", &read_newest_checkpoint, "buckets"_a, "with_state"_a = true, WithoutGil());
}

}  // namespace

void bind_resume(nb::module_& module) {
  bind_lease(module);
  bind_checkpoints(module);
}

}  // namespace noria::bindings
