#pragma once

#include <boost/describe/members.hpp>
#include <boost/mp11/algorithm.hpp>

#include "areas.h"

namespace noria::bindings {

// Binds a struct with the members that its BOOST_DESCRIBE_STRUCT names.
template <class Options>
nb::class_<Options> bind_described(nb::module_& module, const char* name) {
  namespace describe = boost::describe;
  nb::class_<Options> bound(module, name);
  bound.def(nb::init<>());
  boost::mp11::mp_for_each<describe::describe_members<Options, describe::mod_public | describe::mod_inherited>>(
      [&](auto member) { bound.def_rw(member.name, member.pointer); });
  return bound;
}

}  // namespace noria::bindings
