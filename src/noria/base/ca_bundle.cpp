#include "noria/base/ca_bundle.h"

#include <unistd.h>

#include <array>

namespace noria {
namespace {

constexpr std::array kCaBundles{
    "/etc/ssl/certs/ca-certificates.crt",                 // Debian, Ubuntu, Arch
    "/etc/pki/tls/certs/ca-bundle.crt",                   // Red Hat, Amazon Linux
    "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",  // Fedora
    "/etc/ssl/ca-bundle.pem",                             // SUSE
    "/etc/ssl/cert.pem",
};

}  // namespace

const std::string& system_ca_bundle() {
  static const std::string found = [] {
    for (const char* file : kCaBundles)
      if (::access(file, R_OK) == 0) return file;
    return "";
  }();
  return found;
}

}  // namespace noria
