#include "noria/weights/box.h"

#include <fmt/format.h>

#include <cstring>
#include <numeric>

namespace noria {

std::uint64_t Box::elements() const {
  return std::accumulate(size.begin(), size.end(), std::uint64_t{1}, std::multiplies<std::uint64_t>());
}

bool Box::contains(const Box& other) const {
  if (other.offset.size() != offset.size() || other.size.size() != size.size()) return false;
  for (std::size_t d = 0; d < size.size(); ++d) {
    if (other.size[d] < 0 || other.size[d] > size[d] || other.offset[d] < offset[d] ||
        other.offset[d] - offset[d] > size[d] - other.size[d]) {
      return false;
    }
  }
  return true;
}

std::optional<Box> Box::overlap(const Box& other) const {
  Box shared = *this;
  for (std::size_t d = 0; d < size.size(); ++d) {
    shared.offset[d] = std::max(offset[d], other.offset[d]);
    shared.size[d] = std::min(offset[d] + size[d], other.offset[d] + other.size[d]) - shared.offset[d];
    if (shared.size[d] <= 0) return std::nullopt;
  }
  return shared;
}

Box Box::hull(const Box& other) const {
  Box both = *this;
  for (std::size_t d = 0; d < size.size(); ++d) {
    both.offset[d] = std::min(offset[d], other.offset[d]);
    both.size[d] = std::max(offset[d] + size[d], other.offset[d] + other.size[d]) - both.offset[d];
  }
  return both;
}

std::string Box::describe() const {
  std::vector<std::string> ranges;
  for (std::size_t d = 0; d < std::min(offset.size(), size.size()); ++d) {
    // Unsigned, since the box may be one that is being refused.
    const auto end = static_cast<std::uint64_t>(offset[d]) + static_cast<std::uint64_t>(size[d]);
    ranges.push_back(fmt::format("{}:{}", offset[d], static_cast<std::int64_t>(end)));
  }
  return fmt::format("[{}]", fmt::join(ranges, ", "));
}

Strides::Strides(const Box& outer, const Box& inner, std::size_t element_bytes)
    : bytes_(inner.elements() * element_bytes), run_(element_bytes) {
  std::size_t stride = element_bytes;
  for (std::size_t d = inner.size.size(); d-- > 0; stride *= outer.size[d]) {
    start_ += (inner.offset[d] - outer.offset[d]) * stride;
    if (run_ == stride) {
      run_ *= inner.size[d];
    } else if (inner.size[d] > 1) {
      steps_.push_back({static_cast<std::size_t>(inner.size[d]), stride});
    }
  }
}

void Strides::read(Bytes outer, std::size_t first, MutableBytes part) const {
  each_run(first, part.size(), [&](std::size_t place, std::size_t done, std::size_t length) {
    std::memcpy(&part[done], &outer[place], length);
  });
}

void Strides::write(MutableBytes outer, std::size_t first, Bytes part) const {
  each_run(first, part.size(), [&](std::size_t place, std::size_t done, std::size_t length) {
    std::memcpy(&outer[place], &part[done], length);
  });
}

}  // namespace noria
