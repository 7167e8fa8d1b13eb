#pragma once

#include <algorithm>
#include <cstddef>

#include "noria/net/open_files.h"

namespace noria::router {

// How the open-file limit is divided. An open request takes a socket on each side, and running out of them would make
// healthy replicas look dead.
struct SocketShares {
  std::size_t clients = std::max<std::size_t>(net::raise_open_file_limit(), 128) / 2;
  // For probes, the connections that the server turns away, and the process's own descriptors.
  std::size_t spare = std::max<std::size_t>(clients / 16, 48);
  std::size_t requests = clients - spare;
  std::size_t to_replicas = requests + spare / 4;  // The idle ones included.
};

}  // namespace noria::router
