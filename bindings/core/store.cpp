#include <nanobind/stl/map.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>
#include <unistd.h>

#include "areas.h"
#include "noria/store/s3_bucket.h"

namespace noria::bindings {
namespace {

using namespace nb::literals;

bool put(Bucket& bucket, const std::string& key, const nb::bytes& content) {
  const Bytes bytes = noria::bytes_of({content.c_str(), content.size()});
  const nb::gil_scoped_release release;
  return bucket.put(key, source_of(bytes));
}

nb::bytes get(Bucket& bucket, const std::string& key) {
  std::string content;
  {
    const nb::gil_scoped_release release;
    bucket.get(key, [&](Bytes piece) { content += text_of(piece); });
  }
  return nb::bytes(content.data(), content.size());
}

std::shared_ptr<Bucket> open_relayed_bucket(const std::string& url, const std::string& unix_socket,
                                            std::size_t part_bytes, int lifeline) {
  const std::shared_ptr<void> closer(nullptr, [lifeline](void*) { close(lifeline); });
  store::S3Settings settings = store::relay_settings(url, unix_socket, part_bytes);
  settings.lifeline = closer;
  return store::open_s3_bucket(std::move(settings));
}

}  // namespace

void bind_store(nb::module_& module) {
  nb::class_<Bucket>(module, "Bucket")
      .def_prop_ro("url", &Bucket::url)
      .def_prop_ro("poll_interval_s", [](const Bucket& self) { return self.poll_interval().count(); })
      .def("put", &put, "key"_a, "content"_a, "Creates the object, or returns False if the key is taken.")
      .def("get", &get, "key"_a)
      .def("keys", &Bucket::list_after, "folder"_a, "after"_a = "", WithoutGil())
      .def("remove", &Bucket::remove, "key"_a, WithoutGil())
      .def("check_writable", &Bucket::check_writable, WithoutGil())
      .def("discard_unfinished", &Bucket::discard_unfinished, "folder"_a, WithoutGil());
  module.def("open_bucket", &open_bucket, "url"_a, WithoutGil());
  module.def("bucket_environment", [](const std::string& url) { return store::portable_environment(url); }, "url"_a);
  module.def("has_gateway_keys", [] { return store::has_gateway_keys(); });
  module.def("open_relayed_bucket", &open_relayed_bucket, "url"_a, "unix_socket"_a, "part_bytes"_a, "lifeline"_a,
             WithoutGil(), "Takes over the descriptor `lifeline`, and closes it when the bucket is no longer used.");
}

}  // namespace noria::bindings
