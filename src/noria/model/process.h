#pragma once

#include <cstddef>

namespace noria::model {

// Prepares a process to train or serve: sets the threads of the kernels, and has the allocator keep freed memory.
void set_up_process(std::size_t threads);

}  // namespace noria::model
