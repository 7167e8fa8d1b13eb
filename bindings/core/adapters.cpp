#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/shared_ptr.h>

#include "areas.h"
#include "noria/base/files.h"
#include "noria/base/random_id.h"
#include "noria/sync/adapter_publisher.h"

namespace noria::bindings {
namespace {

void publish_adapter(const std::shared_ptr<Bucket>& bucket, Version version, const std::filesystem::path& folder) {
  Files files;
  for (const auto& file : std::filesystem::directory_iterator(folder)) files[file.path().filename()] = read_file(file);
  PublisherOptions options;
  options.run_id = random_id();
  AdapterPublisher publisher(bucket, options);
  publisher.publish(version, std::move(files));
  publisher.flush();
}

}  // namespace

void bind_adapters(nb::module_& module) {
  module.def("publish_adapter", &publish_adapter, nb::arg("bucket"), nb::arg("version"), nb::arg("folder"),
             WithoutGil(), "Makes an empty bucket a run of this one PEFT folder.");
}

}  // namespace noria::bindings
