#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "noria/rollout/batch.h"

// What the loss needs of a batch, as words to send to the other ranks. It is never stored.
namespace noria::run {

std::vector<std::int64_t> to_words(std::span<const rollout::Group> groups);
std::vector<rollout::Group> from_words(const std::vector<std::int64_t>& words);

}  // namespace noria::run
