#pragma once

#include <cstddef>

// Each open request takes a socket, and sockets count against the same limit as the bucket's files and the logs.
namespace noria::net {

// Raises the process's soft limit on open files to the hard one, as far as is of use, and returns it.
std::size_t raise_open_file_limit();

// How many more files and sockets the process may open, once the limit is raised.
std::size_t free_descriptors();

}  // namespace noria::net
