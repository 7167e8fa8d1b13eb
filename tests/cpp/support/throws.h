#pragma once

#include <gmock/gmock.h>

#include <string>

namespace noria::testing {

// Matches a callable that throws a `Kind` whose message contains each of the parts.
template <class Kind, class... Parts>
auto Fails(const Parts&... parts) {
  return ::testing::ThrowsMessage<Kind>(::testing::AllOf(::testing::HasSubstr(std::string(parts))...));
}

}  // namespace noria::testing
