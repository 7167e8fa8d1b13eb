#pragma once

#include <cstdint>
#include <cstdlib>

#include "noria/base/bytes.h"
#include "noria/base/error.h"

namespace noria {

// Each target defines this. It may throw Corrupt or BadInput; anything else is a finding.
void fuzz(Bytes input);

inline void require(bool holds) {
  if (!holds) std::abort();
}

}  // namespace noria

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  try {
    noria::fuzz(std::as_bytes(std::span(data, size)));
  } catch (const noria::Corrupt&) {
    return 0;
  } catch (const noria::BadInput&) {
    return 0;
  }
  return 0;
}
