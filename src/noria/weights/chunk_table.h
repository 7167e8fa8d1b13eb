#pragma once

#include <array>
#include <cstdint>

#include "noria/weights/range_coder.h"
#include "noria/weights/scan.h"

// The table of hazards with which a coded chunk starts.
namespace noria {

// A chunk's old words, by their exponent.
struct Census {
  std::array<std::uint32_t, 256> changed{};
  // An even sample of all `words`, changed or not.
  std::array<std::uint32_t, 256> sampled{};
  std::size_t words = 0;
};

// Writes the table under which these changes and the table itself take the fewest bits. Some word must have changed.
HazardTable put_table(RangeEncoder& coder, const WordFormat& format, const Census& census);
HazardTable get_table(RangeDecoder& coder, const WordFormat& format, std::uint32_t format_version);

}  // namespace noria
