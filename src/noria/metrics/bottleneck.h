#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "noria/metrics/figures.h"

namespace noria::metrics {

enum class Bottleneck { kTrainer, kGeneration, kInflightCap, kReward, kSync, kStaleness, kBalanced, kUnknown };

// The verdict and the sentences that explain it must draw the same lines.
inline constexpr double kFullQueue = 0.7;
inline constexpr double kWastedShare = 0.1;   // Of samples, dropped as stale.
inline constexpr double kBlockedShare = 0.3;  // Of the time, in which the staleness limit lets no sample start.

// As `noria doctor --json` spells it.
std::string_view name(Bottleneck bottleneck);

// Whether the trainer waits for samples, or nothing if the figures do not tell.
std::optional<bool> starved(const Figures& figures);
bool pinned(const Figures& figures);
bool saturated(const Figures& figures);
bool sync_blocks_trainer(const Figures& figures);
bool rewards_pile_up(const Figures& figures);
bool environment_is_slow(const Figures& figures);

Bottleneck judge(const Figures& figures);

}  // namespace noria::metrics
