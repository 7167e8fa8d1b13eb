#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "areas.h"
#include "noria/store/bucket.h"

namespace noria::bindings {
namespace {

using namespace nb::literals;
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

bool put(Bucket& bucket, const std::string& key, const nb::bytes& content) {
  const Bytes bytes = bytes_of({content.c_str(), content.size()});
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
}

}  // namespace noria::bindings
