#pragma once

#include <memory>

#include "areas.h"

namespace noria::bindings {

// A Python object that C++ holds, and may let go of on any thread.
inline std::shared_ptr<const void> hold(nb::object object) {
  return {object.release().ptr(), [](PyObject* held) {
            const nb::gil_scoped_acquire gil;
            nb::handle(held).dec_ref();
          }};
}

}  // namespace noria::bindings
