#include "noria/base/random_id.h"

#include <fmt/core.h>

#include <random>

namespace noria {

std::string random_id() {
  std::random_device random;
  return fmt::format("{:04x}{:08x}", random() & 0xffff, random());
}

}  // namespace noria
