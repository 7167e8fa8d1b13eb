#pragma once

#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>

#include "common.h"
#include "noria/store/bucket.h"

namespace noria::bindings {

// In place of open_bucket(), which knows neither the stores written in Python nor AWS profiles. It takes the GIL.
inline std::shared_ptr<Bucket> open_in_python(const std::string& url) {
  const nb::gil_scoped_acquire acquire;
  return nb::cast<std::shared_ptr<Bucket>>(nb::module_::import_("noria.store.buckets").attr("open_bucket")(url));
}

}  // namespace noria::bindings
