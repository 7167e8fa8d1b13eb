#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>

#include "areas.h"
#include "noria/store/bucket.h"

namespace noria::bindings {

void bind_store(nb::module_& module) {
  using namespace nb::literals;
  nb::class_<Bucket>(module, "Bucket").def_prop_ro("url", &Bucket::url);
  module.def("open_bucket", &open_bucket, "url"_a);
}

}  // namespace noria::bindings
