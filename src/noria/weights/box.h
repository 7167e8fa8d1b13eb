#pragma once

#include <compare>
#include <optional>

#include "noria/weights/tensor.h"

namespace noria {

// The elements of a tensor from `offset` up to `offset + size`, in each dimension.
struct Box {
  Shape offset;
  Shape size;

  static Box whole(const Shape& shape) { return {Shape(shape.size()), shape}; }
  std::uint64_t elements() const;
  // False too for a box with another number of dimensions, or a negative size.
  bool contains(const Box& other) const;
  // Of boxes in the same tensor. Empty if they share no element.
  std::optional<Box> overlap(const Box& other) const;
  // The smallest box that contains both.
  Box hull(const Box& other) const;
  // Such as "[0:288, 0:576]".
  std::string describe() const;
  auto operator<=>(const Box&) const = default;
};

// Where a box's bytes, taken in row-major order, lie among those of a larger box.
class Strides {
 public:
  // The first bytes.
  explicit Strides(std::size_t bytes = 0) : bytes_(bytes), run_(bytes) {}
  Strides(const Box& outer, const Box& inner, std::size_t element_bytes);

  std::size_t bytes() const { return bytes_; }
  bool is_contiguous() const { return steps_.empty(); }

  std::size_t place_of(std::size_t byte) const {
    if (steps_.empty()) return start_ + byte;
    std::size_t place = start_ + byte % run_, run = byte / run_;
    for (std::size_t i = 0; i + 1 < steps_.size(); run /= steps_[i++].count) {
      place += run % steps_[i].count * steps_[i].stride;
    }
    return place + run * steps_.back().stride;
  }

  // Calls visit(place, done, length) for each unbroken run among `size` bytes from `first` on.
  template <class Visit>
  void each_run(std::size_t first, std::size_t size, const Visit& visit) const {
    for (std::size_t done = 0; done < size;) {
      const std::size_t length = std::min(size - done, run_ - (first + done) % run_);
      visit(place_of(first + done), done, length);
      done += length;
    }
  }

  void read(Bytes outer, std::size_t first, MutableBytes part) const;
  void write(MutableBytes outer, std::size_t first, Bytes part) const;

 private:
  struct Step {
    std::size_t count;
    std::size_t stride;
  };

  std::size_t bytes_ = 0;
  std::size_t run_ = 0;
  std::size_t start_ = 0;
  // The dimensions that runs are repeated along, the innermost first.
  std::vector<Step> steps_;
};

}  // namespace noria
