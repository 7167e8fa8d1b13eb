#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>

#include "noria/base/bytes.h"

namespace noria {

// For a large buffer that is about to be filled: touching its pages one by one would cost more than the filling.
inline void prefer_huge_pages(MutableBytes buffer) {
  constexpr std::size_t kLeastBytes = std::size_t{4} << 20;
  if (buffer.size() < kLeastBytes) return;
  const std::size_t before = reinterpret_cast<std::uintptr_t>(buffer.data()) % getpagesize();
  madvise(buffer.data() - before, before + buffer.size(), MADV_HUGEPAGE);
}

}  // namespace noria
