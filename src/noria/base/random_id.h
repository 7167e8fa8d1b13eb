#pragma once

#include <string>

namespace noria {

// Twelve random hexadecimal digits, fit for a run id.
std::string random_id();

}  // namespace noria
