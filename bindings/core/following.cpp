#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>

#include "noria/base/random_id.h"
#include "noria/sync/catalog.h"
#include "noria/sync/follower.h"
#include "tensors.h"

// What an engine other than the built-in one needs to follow a bucket.
namespace noria::bindings {
namespace {

using namespace nb::literals;

using OnAdapter = std::function<void(std::string name, Version, std::map<std::string, nb::bytes> files)>;
// The tensors have been written by then. For each that has changed, it gets an array of where, or None for anywhere.
using OnWeights = std::function<void(Version, std::map<std::string, nb::object>)>;

// Its thread takes the GIL for the callbacks, so the GIL must not be held while that thread is joined.
class CallbackFollower {
 public:
  CallbackFollower(std::shared_ptr<Bucket> bucket, OnAdapter on_adapter)
      : follower_(std::make_unique<Follower>(std::move(bucket), adapter_target(std::move(on_adapter)))) {}
  CallbackFollower(std::shared_ptr<Bucket> bucket, std::vector<PythonTensor> tensors,
                   const std::filesystem::path& base_folder, OnWeights on_weights)
      : tensors_(std::move(tensors)),
        follower_(std::make_unique<Follower>(std::move(bucket), weight_target(base_folder, std::move(on_weights)))) {}
  CallbackFollower(const CallbackFollower&) = delete;
  CallbackFollower& operator=(const CallbackFollower&) = delete;
  ~CallbackFollower() { close(); }

  Follower& running() const {
    if (!follower_) throw Error("the follower is closed");
    return *follower_;
  }

  void close() {
    std::unique_ptr<Follower> closing = std::move(follower_);
    const GilReleased released;
    closing.reset();
  }

 private:
  // A Python exception's own text is a whole traceback, and a follower's status has room for one line.
  template <class Call>
  static void in_python(const Call& call) {
    const nb::gil_scoped_acquire acquire;
    try {
      call();
    } catch (const nb::python_error& error) {
      throw Error("{}", nb::str(error.value()).c_str());
    }
  }

  static FollowerTarget adapter_target(OnAdapter on_adapter) {
    FollowerTarget target;
    target.on_adapter = [on_adapter = std::move(on_adapter)](const AdapterUpdate& update) {
      in_python([&] {
        std::map<std::string, nb::bytes> files;
        for (const auto& [name, content] : update.files) files.emplace(name, nb::bytes(content.data(), content.size()));
        on_adapter(update.name, update.version, std::move(files));
      });
    };
    return target;
  }

  FollowerTarget weight_target(const std::filesystem::path& base_folder, OnWeights on_weights) const {
    FollowerTarget target;
    target.weights = views_of(tensors_);
    target.base_folder = base_folder;
    target.on_weights = [views = target.weights, on_weights = std::move(on_weights)](WeightUpdate& update) {
      std::map<std::string, std::optional<std::vector<std::int64_t>>> positions;
      for (const MutableTensorView& view : views) positions.emplace(view.name, update.patch.positions(view));
      update.patch.commit();
      in_python([&] {
        std::map<std::string, nb::object> changes;
        for (auto& [name, places] : positions) {
          if (places && places->empty()) continue;
          nb::object& change = changes[name] = nb::none();
          if (places) change = to_array(std::move(*places)).cast();
        }
        on_weights(update.version, std::move(changes));
      });
    };
    return target;
  }

  std::vector<PythonTensor> tensors_;
  std::unique_ptr<Follower> follower_;
};

nb::dict status_of(const CallbackFollower& follower) {
  const FollowerStatus status = follower.running().status();
  nb::dict fields;
  fields["version"] = status.version;
  fields["name"] = status.name;
  fields["newest"] = status.newest;
  fields["failures"] = status.failures;
  fields["error"] = status.error;
  fields["incompatible"] = status.incompatible;
  return fields;
}

std::optional<Manifest> find_manifest(std::shared_ptr<Bucket> bucket, std::optional<Version> version) {
  Catalog catalog(std::move(bucket));
  if (!catalog.refresh()) return std::nullopt;
  const std::string key = version ? manifest_key(*version) : catalog.keys().back();
  return catalog.lists(key) ? std::optional(catalog.read(key)) : std::nullopt;
}

// Each tensor's name, dtype and shape, and the offset and size of its bytes in the file.
auto tensor_layout(const std::filesystem::path& path) {
  const Safetensors file = Safetensors::open(path);
  std::vector<std::tuple<std::string, std::string, Shape, std::int64_t, std::size_t>> layout;
  for (const TensorView& tensor : file.tensors()) {
    layout.emplace_back(tensor.name, dtype_name(tensor.dtype), tensor.shape, tensor.data.data() - file.bytes().data(),
                        tensor.data.size());
  }
  return layout;
}

}  // namespace

void bind_following(nb::module_& module) {
  nb::class_<Manifest>(module, "Manifest")
      .def_prop_ro("version", [](const Manifest& self) { return self.id.version; })
      .def_prop_ro("name", [](const Manifest& self) { return self.id.name; })
      .def_prop_ro("kind", [](const Manifest& self) { return std::string(kind_name(self.kind)); })
      .def_prop_ro("is_sharded", [](const Manifest& self) { return self.layout.has_value(); })
      .def_prop_ro("has_weights", [](const Manifest& self) { return self.id.weights_hash.has_value(); });
  module.def("find_manifest", &find_manifest, "bucket"_a, "version"_a = nb::none(), WithoutGil(),
             "By default, the newest.");
  module.def("tensor_layout", &tensor_layout, "path"_a);
  module.def("random_id", &random_id);

  nb::class_<CallbackFollower>(module, "CallbackFollower")
      .def(nb::init<std::shared_ptr<Bucket>, OnAdapter>(), "bucket"_a, "on_adapter"_a)
      .def(nb::init<std::shared_ptr<Bucket>, std::vector<PythonTensor>, const std::filesystem::path&, OnWeights>(),
           "bucket"_a, "tensors"_a.noconvert(), "base_folder"_a, "on_weights"_a)
      .def("status", &status_of, nb::sig("def status(self) -> dict[str, object]"))
      .def(
          "nudge", [](const CallbackFollower& self, Version version) { self.running().nudge(version); }, "version"_a)
      .def("close", &CallbackFollower::close);
}

}  // namespace noria::bindings
