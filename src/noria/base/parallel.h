#pragma once

#include <cstddef>
#include <functional>

namespace noria {

// Threads that one parallel_for may use, the caller included. The default is the cores this process may run on.
void set_thread_count(std::size_t count);
std::size_t thread_count();

// Calls body(0) to body(tasks - 1), each once, and rethrows the first exception. Any thread may call it, and a nested
// call runs in place. The caller works too, and never waits for a helper that has not started, so that processes
// which share cores do not stall at barriers as they do under OpenMP.
void parallel_for(std::size_t tasks, const std::function<void(std::size_t)>& body);

}  // namespace noria
