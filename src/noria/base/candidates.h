#pragma once

#include <cstdint>

namespace noria {

// Under top_p, top_k or min_p a token is drawn from a set of candidates, which goes to the trainer with it. This is the
// largest top_k for which it does.
inline constexpr std::int64_t kMaxCandidates = 1024;

}  // namespace noria
