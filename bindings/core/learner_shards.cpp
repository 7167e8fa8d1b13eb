#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>

#include "hold.h"
#include "noria/run/shards.h"
#include "tensors.h"

namespace noria::bindings {
namespace {

using namespace nb::literals;

// A file's name, size and hash, which can be sent to another rank.
using PlainObject = std::tuple<std::string, std::uint64_t, std::string>;

PlainObject plain_object(const ObjectRef& object) { return {object.file, object.size, object.hash.hex()}; }

ObjectRef object_from(const PlainObject& plain) {
  const auto& [file, size, hash] = plain;
  const std::optional<Hash> parsed = Hash::parse(hash);
  if (!parsed) throw BadInput("{} is not a hash", hash);
  return {file, size, *parsed};
}

// With the GIL. Noria's errors keep their kinds, on which the callers act.
template <class Call>
auto keeping_error_kinds(const Call& call) {
  const nb::gil_scoped_acquire gil;
  try {
    return call();
  } catch (const nb::python_error& error) {
    const std::string message = nb::str(error.value()).c_str();
    const nb::module_ core = nb::module_::import_("noria._core");
    if (error.matches(core.attr("BadInput"))) throw BadInput("{}", message);
    if (error.matches(core.attr("NotFound"))) throw NotFound("{}", message);
    if (error.matches(core.attr("Corrupt"))) throw Corrupt("{}", message);
    if (error.matches(core.attr("Retryable"))) throw Retryable("{}", message);
    if (error.matches(core.attr("Error"))) throw Error("{}", message);
    throw;
  }
}

// Calls the Python subclass's methods of the same names.
class PythonShards final : public run::Shards {
 public:
  void connect(const std::string& bucket_url, const WeightPublisherOptions& options) override {
    keeping_error_kinds([&] { method("connect")(bucket_url, nb::cast(options, nb::rv_policy::copy)); });
  }
  void publish(Version version) override {
    keeping_error_kinds([&] { method("publish")(version); });
  }
  metrics::Record published_size() override {
    return keeping_error_kinds([&] { return nb::cast<metrics::Record>(method("published_size")()); });
  }
  void flush() override {
    keeping_error_kinds([&] { method("flush")(); });
  }
  void disconnect() override {
    keeping_error_kinds([&] { method("disconnect")(); });
  }

  resume::HeldParts copy_state() override {
    return keeping_error_kinds([&] {
      const nb::object parts = method("copy_state")();
      const auto upload = [parts = nb::handle(parts), owner = hold(parts)](const std::string& folder, bool read_back) {
        const auto stored = keeping_error_kinds(
            [&] { return nb::cast<std::vector<PlainObject>>(parts.attr("upload")(folder, read_back)); });
        std::vector<ObjectRef> objects(stored.size());
        std::ranges::transform(stored, objects.begin(), object_from);
        return objects;
      };
      return resume::HeldParts{upload, nb::cast<bool>(parts.attr("is_copy"))};
    });
  }

  void restore(std::int64_t steps, const std::string& bucket_url, const std::string& folder,
               const std::vector<ObjectRef>& parts) override {
    std::vector<PlainObject> plain(parts.size());
    std::ranges::transform(parts, plain.begin(), plain_object);
    keeping_error_kinds([&] { method("restore")(steps, bucket_url, folder, plain); });
  }

 private:
  nb::object method(const char* name) const { return nb::find(static_cast<const run::Shards*>(this)).attr(name); }
};

nb::typed<nb::list, nb::any> fetch_state_part(Bucket& bucket, const std::string& folder, const PlainObject& part) {
  std::unique_ptr<Safetensors> file;
  {
    const GilReleased released;
    file = std::make_unique<Safetensors>(resume::fetch_part(bucket, folder, object_from(part)));
  }
  const nb::capsule owner(file.get(), [](void* held) noexcept { delete static_cast<Safetensors*>(held); });
  nb::list raw;
  for (const TensorView& tensor : file.release()->tensors()) {
    const Array<const std::uint8_t> bytes(tensor.data.data(), {tensor.data.size()}, owner);
    raw.append(nb::make_tuple(tensor.name, std::string(dtype_name(tensor.dtype)), tensor.shape, bytes));
  }
  return raw;
}

}  // namespace

void bind_learner_shards(nb::module_& module) {
  using resume::StatePart;
  nb::class_<run::Shards, PythonShards>(module, "Shards", "A subclass has the methods of run/shards.h.")
      .def(nb::init<>());
  nb::class_<StatePart>(module, "StatePart", "Unless it is a copy, keep the tensors alive until it is uploaded.")
      .def(
          "__init__",
          [](StatePart* self, const std::vector<PythonTensor>& tensors, std::int64_t steps) {
            new (self) StatePart(read_only(views_of(tensors)), steps);
          },
          "tensors"_a.noconvert(), "steps"_a, WithoutGil())
      .def_prop_ro("is_copy", &StatePart::is_copy)
      .def(
          "upload",
          [](const StatePart& self, Bucket& bucket, const std::string& folder, std::size_t index, std::size_t count,
             bool read_back) {
            return plain_object(self.upload(bucket, folder, resume::part_file(index, count), read_back));
          },
          "bucket"_a, "folder"_a, "index"_a, "count"_a, "read_back"_a, WithoutGil());
  module.def("fetch_state_part", &fetch_state_part, "bucket"_a, "folder"_a, "part"_a,
             "Its tensors, with read-only bytes in a scratch file.");
}

}  // namespace noria::bindings
