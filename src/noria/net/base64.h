#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "noria/base/bytes.h"

// With padding and without line breaks, for less than 1 GiB.
namespace noria::net {

std::string to_base64(Bytes bytes);
// Nothing if the text is not base64.
std::optional<std::string> from_base64(std::string_view text);

}  // namespace noria::net
