#pragma once

#include <hwy/aligned_allocator.h>

#include <cstdint>
#include <new>

namespace noria::model::cpu {

// Aligned working memory that only grows, so that a thread's kernels stop allocating after their first calls.
class Scratch {
 public:
  // The content is undefined, and earlier pointers become invalid.
  float* floats(std::int64_t count) {
    if (count > capacity_) {
      capacity_ = 0;
      data_ = hwy::AllocateAligned<float>(count + count / 4);
      if (!data_) throw std::bad_alloc();
      capacity_ = count + count / 4;
    }
    return data_.get();
  }

 private:
  hwy::AlignedFreeUniquePtr<float[]> data_;
  std::int64_t capacity_ = 0;
};

}  // namespace noria::model::cpu
