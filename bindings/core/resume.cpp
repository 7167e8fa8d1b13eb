#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/set.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "noria/base/files.h"
#include "noria/resume/checkpoint_writer.h"
#include "noria/resume/results.h"
#include "noria/weights/checkpoint.h"
#include "noria/weights/weights.h"
#include "options.h"

namespace noria::bindings {
namespace {

using namespace nb::literals;
using namespace resume;
using Path = std::filesystem::path;

std::pair<std::size_t, std::size_t> weights_size(const Path& path) {
  const Checkpoint checkpoint = Checkpoint::open(path);
  std::size_t elements = 0, bytes = 0;
  for (const TensorView& tensor : checkpoint.tensors()) {
    elements += tensor.elements();
    bytes += tensor.data.size();
  }
  return {elements, bytes};
}

void sleep_until_signalled(Seconds time) {
  const nb::gil_scoped_acquire gil;
  nb::module_::import_("time").attr("sleep")(time.count());
}

void bind_lease(nb::module_& module) {
  nb::class_<LeaseRequest>(module, "LeaseRequest")
      .def(nb::init<>())
      .def_rw("resume", &LeaseRequest::resume)
      .def_rw("run_id", &LeaseRequest::run_id)
      .def_rw("identity", &LeaseRequest::identity)
      .def_rw("may_change", &LeaseRequest::may_change)
      .def_rw("settings", &LeaseRequest::settings)
      .def_rw("max_staleness", &LeaseRequest::max_staleness);
  nb::class_<Lease>(module, "Lease")
      .def(
          "__init__",
          [](Lease* self, const std::shared_ptr<Bucket>& bucket, LeaseRequest request) {
            request.pause = &sleep_until_signalled;
            new (self) Lease(bucket, request);
          },
          "bucket"_a, "request"_a, WithoutGil())
      .def_static("check_request", &Lease::check_request, "bucket"_a, "request"_a, WithoutGil())
      .def_static("settings_of", &Lease::settings_of, "bucket"_a, WithoutGil())
      .def_prop_ro("bucket", &Lease::bucket)
      .def_prop_ro("run_id", &Lease::run_id)
      .def_prop_ro("generation", &Lease::generation)
      .def_prop_ro("first_version", &Lease::first_version)
      .def_prop_ro("lost", &Lease::lost)
      .def("check", &Lease::check, WithoutGil())
      .def("discard_run", &Lease::discard_run, WithoutGil());
  module.def(
      "weights_hash", [](const Path& folder) { return Weights(Checkpoint::open(folder).tensors()).hash().hex(); },
      "folder"_a, WithoutGil());
  module.def("weights_size", &weights_size, "path"_a, "The elements and the bytes of a checkpoint.");
}

// Returns what has cut the log's start off, if anything.
std::string write_log(const Snapshot& snapshot, const std::string& file, const Path& path) {
  std::string damage;
  write_file(path, [&](const ByteSink& sink) {
    try {
      snapshot.read_log(file, sink);
    } catch (const NotFound& error) {
      damage = error.what();
    } catch (const Corrupt& error) {
      damage = error.what();
    }
  });
  return damage;
}

void bind_checkpoints(nb::module_& module) {
  bind_described<CheckpointOptions>(module, "CheckpointOptions");
  nb::class_<PromptLedger>(module, "PromptLedger")
      .def_ro("next", &PromptLedger::next)
      .def_ro("open", &PromptLedger::open);
  nb::class_<Snapshot>(module, "Snapshot")
      .def_prop_ro("step", [](const Snapshot& self) { return self.progress.step; })
      .def_prop_ro("logs",
                   [](const Snapshot& self) {
                     std::set<std::string> files;
                     for (const auto& [file, tail] : self.logs) files.insert(file);
                     return files;
                   })
      .def("verify_state", &Snapshot::verify_state, WithoutGil())
      .def("write_log", &write_log, "file"_a, "path"_a, WithoutGil())
      .def(
          "verify_log", [](const Snapshot& self, const std::string& file) { self.read_log(file, [](Bytes) {}); },
          "file"_a, WithoutGil());
  nb::class_<CheckpointId>(module, "CheckpointId")
      .def_ro("generation", &CheckpointId::generation)
      .def_ro("step", &CheckpointId::step);
  module.def("list_checkpoints", &list_checkpoints, "bucket"_a, WithoutGil());
  module.def(
      "read_checkpoint",
      [](const std::shared_ptr<Bucket>& bucket, CheckpointId id) { return read_checkpoint(bucket, id, false); },
      "bucket"_a, "id"_a, WithoutGil(), "Without its state.");
  module.def(
      "read_newest_checkpoint",
      [](const std::vector<std::shared_ptr<Bucket>>& buckets, bool with_state) {
        return read_newest_checkpoint(buckets, with_state);
      },
      "buckets"_a, "with_state"_a = true, WithoutGil());
}

void bind_results(nb::module_& module) {
  nb::class_<Result>(module, "Result")
      .def(nb::init<std::string, std::int64_t, std::int64_t, Version, std::optional<double>, std::string>(), "kind"_a,
           "generation"_a, "step"_a, "version"_a, "reward"_a = nb::none(), "evaluation"_a = "")
      .def_ro("kind", &Result::kind)
      .def_ro("generation", &Result::generation)
      .def_ro("step", &Result::step)
      .def_ro("version", &Result::version)
      .def_ro("reward", &Result::reward)
      .def_ro("evaluation", &Result::evaluation);
  module.def("write_result", &write_result, "bucket"_a, "result"_a, "folder"_a, WithoutGil());
  module.def("list_results", &list_results, "bucket"_a, WithoutGil());
  module.def("read_result", &read_result, "bucket"_a, "result"_a, "folder"_a, WithoutGil());
  module.def("verify_result", &verify_result, "bucket"_a, "result"_a, WithoutGil());
}

}  // namespace

void bind_resume(nb::module_& module) {
  bind_lease(module);
  bind_checkpoints(module);
  bind_results(module);
}

}  // namespace noria::bindings
