#include <cstring>
#include <memory>

#include "noria/base/error.h"
#include "noria/model/cuda/backends.h"
#include "noria/model/cuda/kernels.cuh"

namespace noria::model::cuda {
namespace {

template <class Args>
void emulate(const Args& args) {
  using Own = Kernel<Args>;
  const Grid grid = Own::grid(args);
  if (grid.threads > Own::kMostThreads) throw Error("a block of {} threads is past its bound", grid.threads);
  struct Memory {
    typename Own::Shared shared;
  };
  const auto memory = std::make_unique<Memory>();
  for (int block = 0; block < grid.blocks; ++block) {
    // NaN, wherever a block reads what it has not written.
    std::memset(static_cast<void*>(memory.get()), 0xFF, sizeof(Memory));
    emulate_block(block, grid.threads, [&] { Own::run(args, memory->shared); });
  }
}

}  // namespace

std::int64_t run_emulated(const Launch& launch) {
  bytes_moved = 0;
  std::visit([](const auto& args) { emulate(args); }, launch);
  return bytes_moved;
}

}  // namespace noria::model::cuda
