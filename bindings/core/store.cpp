#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "noria/base/huge_pages.h"
#include "noria/store/directory_bucket.h"
#include "noria/store/http_pool.h"
#include "noria/store/pacing.h"
#include "noria/store/s3_bucket.h"
#include "python_call.h"

namespace noria::bindings {
namespace {

using namespace nb::literals;

bool put(Bucket& bucket, const std::string& key, const nb::bytes& content) {
  const Bytes bytes = noria::bytes_of({content.c_str(), content.size()});
  const GilReleased released;
  return bucket.put(key, source_of(bytes));
}

// Throws std::bad_alloc, and leaves `bytes` empty then.
MutableBytes resize(nb::object& bytes, std::size_t size) {
  PyObject* resized = bytes.release().ptr();
  park_at_shutdown([&] {
    const PyGILState_STATE state = PyGILState_Ensure();
    if (_PyBytes_Resize(&resized, size) != 0) PyErr_Clear();
    PyGILState_Release(state);
  });
  if (resized == nullptr) throw std::bad_alloc();
  bytes = nb::steal(resized);
  return std::as_writable_bytes(std::span(PyBytes_AS_STRING(resized), size));
}

// Straight into the result, which grows without being copied once it is large.
nb::bytes collect(const ByteSource& source) {
  nb::object content = nb::bytes("", 0);
  std::size_t size = 0;
  {
    const GilReleased released;
    MutableBytes room;
    source([&](Bytes piece) {
      if (size + piece.size() > room.size()) prefer_huge_pages(room = resize(content, 2 * (size + piece.size())));
      std::ranges::copy(piece, room.begin() + size);
      size += piece.size();
    });
  }
  resize(content, size);
  return nb::borrow<nb::bytes>(content);
}

nb::bytes get(Bucket& bucket, const std::string& key) {
  return collect([&](const ByteSink& sink) { bucket.get(key, sink); });
}

nb::bytes get_range(Bucket& bucket, const std::string& key, std::uint64_t offset, std::uint64_t size) {
  return collect([&](const ByteSink& sink) { bucket.get_range(key, offset, size, sink); });
}

Seconds renewal_time(double in_s) { return monotonic_now() + Seconds(in_s); }

std::shared_ptr<Bucket> open_s3(store::S3Settings settings, const std::string& credentials_source, double renew_in_s,
                                const nb::object& renewer) {
  settings.credentials_source = credentials_source;
  settings.credentials.renew_at = renewal_time(renew_in_s);
  const std::shared_ptr<PyObject> callee(Py_NewRef(renewer.ptr()), [](PyObject* held) {
    park_at_shutdown([&] {
      const PyGILState_STATE state = PyGILState_Ensure();
      Py_DECREF(held);
      PyGILState_Release(state);
    });
  });
  settings.renew_credentials = [callee](const std::stop_token& stop) {
    const std::vector<std::string> fields = PythonCall(callee.get(), {}, stop).receive_fields();
    return store::Credentials{fields.at(0), fields.at(1), fields.at(2), renewal_time(std::stod(fields.at(3)))};
  };
  const GilReleased released;
  return store::open_s3_bucket(std::move(settings));
}

void bind_s3(nb::module_& module) {
  using store::BucketUrl;
  using store::S3Settings;
  nb::class_<BucketUrl>(module, "BucketUrl")
      .def_static(
          "parse", [](const std::string& url) { return BucketUrl::parse(url); }, "url"_a)
      .def_ro("url", &BucketUrl::url)
      .def_ro("owner", &BucketUrl::owner)
      .def_ro("bucket", &BucketUrl::bucket)
      .def_ro("prefix", &BucketUrl::prefix);
  nb::class_<S3Settings>(module, "S3Settings")
      .def_static(
          "parse",
          [](const std::string& url, std::map<std::string, std::string> variables) {
            return store::s3_settings(url, [&](const std::string& name) { return variables[name]; });
          },
          "url"_a, "variables"_a)
      .def("open", &open_s3, "credentials_source"_a, "renew_in_s"_a, "renewer"_a,
           "`renewer._serve` answers with the key id, the secret, the session token and `renew_in_s`.");
  module.def(
      "retry_after_s",
      [](const std::string& header) { return store::parse_retry_after(header).value_or(Seconds(0)).count(); },
      "header"_a);
  nb::class_<store::Quota>(module, "Quota")
      .def_static(
          "parse", [](const std::string& header) { return store::Quota::parse(header); }, "header"_a)
      .def_ro("remaining", &store::Quota::remaining)
      .def_prop_ro("renewed_in_s", [](const store::Quota& self) { return self.renewed_in.count(); })
      .def_prop_ro("poll_interval_s", [](const store::Quota& self) { return self.poll_interval().count(); });
}

}  // namespace

void bind_store(nb::module_& module) {
  nb::class_<Bucket>(module, "Bucket")
      .def_prop_ro("url", &Bucket::url)
      .def_prop_ro("poll_interval_s", [](const Bucket& self) { return self.poll_interval().count(); })
      .def("put", &put, "key"_a, "content"_a, "Creates the object, or returns False if the key is taken.")
      .def("get", &get, "key"_a)
      .def("get_range", &get_range, "key"_a, "offset"_a, "size"_a)
      .def("keys", &Bucket::list_after, "folder"_a, "after"_a = "", WithoutGil())
      .def("remove", &Bucket::remove, "key"_a, WithoutGil())
      .def("check_writable", &Bucket::check_writable, WithoutGil())
      .def("discard_unfinished", &Bucket::discard_unfinished, "folder"_a, WithoutGil());
  module.def(
      "open_folder",
      [](const std::filesystem::path& folder) -> std::shared_ptr<Bucket> {
        return std::make_shared<DirectoryBucket>(folder);
      },
      "folder"_a, WithoutGil());
  bind_s3(module);
}

}  // namespace noria::bindings
