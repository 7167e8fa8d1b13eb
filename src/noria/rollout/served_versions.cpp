#include "noria/rollout/served_versions.h"

#include <fmt/core.h>

#include <algorithm>

namespace noria::rollout {

void ServedVersions::update(const std::vector<net::ListedModel>& models, Seconds now) {
  failure_.clear();
  std::map<Version, Entry> current;
  for (const net::ListedModel& model : models) {
    if (!model.version) continue;
    Entry entry{.model = model.name, .offered_from = model.on_every_replica ? now : now + grace_, .listed = true};
    for (const auto& [version, known] : entries_) {
      if (known.model != model.name) continue;
      if (version == model.version) entry.offered_from = std::min(entry.offered_from, known.offered_from);
      // Full weights may advance faster than the grace, so each version stays until its own is over.
      if (version < model.version && version >= floor_)
        current.emplace(version, Entry{known.model, known.offered_from, false});
    }
    current.emplace(*model.version, std::move(entry));
  }
  entries_ = std::move(current);
}

void ServedVersions::unreachable(std::string cause) {
  failure_ = std::move(cause);
  entries_.clear();
}

std::optional<Target> ServedVersions::newest(Version trainer, Seconds now) {
  std::optional<Target> found;
  for (const auto& [version, entry] : entries_) {
    if (version >= floor_ && version <= trainer && entry.offered_from <= now) found = Target{entry.model, version};
  }
  if (found) floor_ = found->version;
  return found;
}

std::optional<Target> ServedVersions::exactly(Version version, Seconds now) const {
  const auto found = entries_.find(version);
  if (found == entries_.end() || !found->second.listed || found->second.offered_from > now) return std::nullopt;
  return Target{found->second.model, version};
}

bool ServedVersions::passed(Version version) const {
  const auto found = entries_.find(version);
  return (found == entries_.end() || !found->second.listed) && entries_.upper_bound(version) != entries_.end();
}

std::string ServedVersions::describe() const {
  if (!failure_.empty()) return failure_;
  if (entries_.empty()) return "the server lists no model with a version";
  return fmt::format("the server's newest version is {}", entries_.rbegin()->first);
}

}  // namespace noria::rollout
