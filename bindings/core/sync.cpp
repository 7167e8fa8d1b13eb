#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/variant.h>

#include "../buckets.h"
#include "noria/sync/pull.h"
#include "noria/sync/update_slot.h"
#include "noria/sync/verify.h"
#include "options.h"
#include "publishers.h"

namespace noria::bindings {
namespace {

using namespace nb::literals;

using BucketOrUrl = std::variant<std::shared_ptr<Bucket>, std::string>;

std::shared_ptr<Bucket> bucket_of(const BucketOrUrl& bucket) {
  const auto* url = std::get_if<std::string>(&bucket);
  return url != nullptr ? open_in_python(*url) : std::get<std::shared_ptr<Bucket>>(bucket);
}

class HeldPublisher {
  // These outlive the publisher, whose thread reads them.
  std::vector<PythonTensor> tensors_;
  std::mutex mutex_;
  std::map<Version, std::int64_t> steps_;

  WeightPublisherOptions with_steps(WeightPublisherOptions options) {
    options.step_of = [this](Version version) {
      const std::lock_guard lock(mutex_);
      return steps_.contains(version) ? std::optional(steps_.at(version)) : std::nullopt;
    };
    return options;
  }

 public:
  HeldPublisher(const BucketOrUrl& bucket, const std::vector<PythonTensor>& tensors,
                const WeightPublisherOptions& options)
      : tensors_(tensors), publisher(bucket_of(bucket), views_of(tensors), with_steps(options)) {}

  void publish(Version version, std::optional<std::int64_t> step) {
    if (step) {
      const std::lock_guard lock(mutex_);
      steps_.emplace(version, *step);
    }
    publisher.publish(version);
  }

  WeightPublisher publisher;
};

struct Commit {
  Version version = 0;
  // For each of the tensors asked about: where it has changed, or None for anywhere.
  std::vector<std::optional<Array<std::int64_t>>> positions;
};

class HeldFollower {
 public:
  HeldFollower(const BucketOrUrl& bucket, const std::vector<PythonTensor>& tensors,
               const std::optional<std::filesystem::path>& base_folder)
      : tensors_(tensors),
        follower_(bucket_of(bucket), {.on_adapter = {},
                                      .weights = views_of(tensors),
                                      .base_folder = base_folder.value_or(""),
                                      .on_weights = [this](WeightUpdate& update) { slot_.offer(update); }}) {}
  ~HeldFollower() { slot_.close(); }

  std::optional<Commit> commit(double patience_s, const std::vector<std::size_t>& mirrored) {
    std::optional<Commit> commit;
    std::vector<std::optional<std::vector<std::int64_t>>> positions;
    {
      const GilReleased released;
      slot_.take(Seconds(patience_s), [&](WeightUpdate& update) {
        for (const std::size_t i : mirrored) positions.push_back(update.patch.positions(view_of(tensors_.at(i))));
        update.patch.commit();
        commit = {update.version, {}};
      });
    }
    for (auto& places : positions) {
      commit->positions.push_back(places ? std::optional(to_array(std::move(*places))) : std::nullopt);
    }
    return commit;
  }

  FollowerStatus status() const { return follower_.status(); }
  void nudge(Version version) { follower_.nudge(version); }

 private:
  std::vector<PythonTensor> tensors_;
  UpdateSlot slot_;
  Follower follower_;
};

void bind_publisher(nb::module_& module) {
  using Options = WeightPublisherOptions;
  bind_described<Options>(module, "WeightPublisherOptions");
  nb::class_<EncodedVersion>(module, "EncodedVersion")
      .def_ro("version", &EncodedVersion::version)
      .def_ro("name", &EncodedVersion::name)
      .def_ro("changed", &EncodedVersion::changed)
      .def_ro("density", &EncodedVersion::density)
      .def_ro("bytes", &EncodedVersion::bytes)
      .def_prop_ro("encode_s", [](const EncodedVersion& self) { return self.encode_time.count(); });
  bind_publishing<HeldPublisher>(module, "WeightPublisher")
      .def(nb::init<const BucketOrUrl&, const std::vector<PythonTensor>&, const Options&>(), "bucket"_a,
           "tensors"_a.noconvert(), "options"_a, WithoutGil())
      .def("publish", &HeldPublisher::publish, "version"_a, "step"_a = nb::none(), WithoutGil());
}

void bind_follower(nb::module_& module) {
  nb::class_<FollowerStatus>(module, "FollowerStatus")
      .def_ro("error", &FollowerStatus::error)
      .def_ro("incompatible", &FollowerStatus::incompatible);
  nb::class_<Commit>(module, "Commit")
      .def_ro("version", &Commit::version)
      .def_ro("positions", &Commit::positions, nb::rv_policy::automatic);
  nb::class_<HeldFollower>(module, "WeightFollower")
      .def(
          nb::init<const BucketOrUrl&, const std::vector<PythonTensor>&, const std::optional<std::filesystem::path>&>(),
          "bucket"_a, "tensors"_a.noconvert(), "base_folder"_a.none())
      .def("commit", &HeldFollower::commit, "patience_s"_a, "mirrored"_a)
      .def("nudge", &HeldFollower::nudge, "version"_a)
      .def("status", &HeldFollower::status);
}

}  // namespace

void bind_sync(nb::module_& module) {
  bind_publisher(module);
  bind_follower(module);
  nb::class_<Verdict>(module, "Verdict")
      .def_ro("version", &Verdict::version)
      .def_ro("kind", &Verdict::kind)
      .def_ro("bytes", &Verdict::bytes)
      .def_ro("problem", &Verdict::problem)
      .def_prop_ro("weights_hash",
                   [](const Verdict& self) { return self.weights_hash ? self.weights_hash->hex() : ""; });
  module.def("list_versions", &list_versions, "bucket"_a, WithoutGil());
  module.def(
      "pull",
      [](const BucketOrUrl& bucket, std::optional<Version> version, const std::filesystem::path& folder,
         const BaseResolver& resolve_base) { return pull(bucket_of(bucket), version, folder, resolve_base).version; },
      "bucket"_a, "version"_a.none(), "folder"_a, "resolve_base"_a, WithoutGil());
  module.def(
      "verify",
      [](const BucketOrUrl& bucket, const BaseResolver& resolve_base, const std::function<void(Verdict)>& report) {
        verify(bucket_of(bucket), resolve_base, report);
      },
      "bucket"_a, "resolve_base"_a, "report"_a, WithoutGil());
}

}  // namespace noria::bindings
