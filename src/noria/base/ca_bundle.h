#pragma once

#include <string>

namespace noria {

// This host's file of trusted certificate authorities, or "" if it has none in a known place. A wheel carries the
// libcurl and OpenSSL of the system that built it, and they look only where that system keeps the file.
const std::string& system_ca_bundle();

}  // namespace noria
