#pragma once

#include <nanobind/nanobind.h>

#include "gil.h"

namespace noria::bindings {

namespace nb = nanobind;

using WithoutGil = nb::call_guard<GilReleased>;

}  // namespace noria::bindings
