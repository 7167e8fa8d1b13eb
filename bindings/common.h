#pragma once

#include <nanobind/nanobind.h>

namespace noria::bindings {

namespace nb = nanobind;

using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

}  // namespace noria::bindings
