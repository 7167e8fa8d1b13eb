#include "noria/router/intent.h"

#include <algorithm>

#include "noria/router/fields.h"

namespace noria::router {
namespace {

Change bare(Change::Kind kind, const char* path) { return {.kind = kind, .request = {.method = "POST", .path = path}}; }

}  // namespace

Change Change::unload(const std::string& adapter) {
  return {.kind = Kind::kUnload, .request = unload_request(adapter), .adapter = adapter};
}

void Holdings::record(const Change& change, int status) {
  const bool done = status == 200;
  const bool refused = status >= 400 && status < 500;
  // A gateway's error says no more than silence does.
  const bool unknown = status == kNoAnswer || status > 501;
  switch (change.kind) {
    case Change::Kind::kLoad:
      if (done || unknown) adapters_[change.adapter] = done ? change.serial : kUnsure;
      if (change.inherited && !done && !unknown) refused_.insert(change.serial);
      break;
    case Change::Kind::kUnload:
      if (unknown) adapters_.emplace(change.adapter, kForeign);
      if (const auto held = adapters_.find(change.adapter);
          held != adapters_.end() && (done || (refused && held->second != kUnsure))) {
        adapters_.erase(held);
      }
      break;
    case Change::Kind::kPause:
      if (done) paused_ = true;
      if (!done && !refused && paused_ != true) paused_.reset();
      break;
    case Change::Kind::kResume:
      // A replica without the route was never paused.
      if (done || status == 404) paused_ = false;
      if (unknown) doubt();
      break;
    case Change::Kind::kResetCache:
      owes_reset_ = unknown;
      break;
  }
}

void Holdings::doubt() {
  if (paused_ == true) paused_.reset();
  refused_.clear();
}

const Change* Intent::find(const std::string& adapter) const {
  const auto found = std::ranges::find(loads_, adapter, &Change::adapter);
  return found == loads_.end() ? nullptr : &*found;
}

void Intent::inherit(const std::vector<net::ListedModel>& models) {
  for (const net::ListedModel& model : models) {
    std::optional<net::Request> request = load_request(model);
    if (!request || wants(model.name) || changing(model.name)) continue;
    want({Change::Kind::kLoad, std::move(*request), model.name, next_serial(), true});
  }
}

void Intent::forget(const std::string& adapter) {
  has_unloaded_ = true;
  std::erase_if(loads_, [&](const Change& load) { return load.adapter == adapter; });
}

void Intent::begin_switch(const Change& change) {
  ++switching_;
  if (change.kind == Change::Kind::kResume) {
    pause_.reset();
  } else if (!pause_) {
    pause_ = change;
  }
}

void Intent::end_switch(const Change& change, bool taken) {
  --switching_;
  if (!taken && pause_ && pause_->serial == change.serial) pause_.reset();
}

std::optional<Change> Intent::next_step(Holdings& holdings, const std::vector<net::ListedModel>& models) const {
  const auto listed = [&](const std::string& name) {
    const auto found = std::ranges::find(models, name, &net::ListedModel::name);
    return found == models.end() ? nullptr : &*found;
  };
  // First, because the replica's open requests may be frozen.
  if (switching_ == 0 && holdings.paused_ != paused())
    return paused() ? pause_ : bare(Change::Kind::kResume, "/resume");

  std::erase_if(holdings.adapters_, [&](const auto& held) {
    return held.second != Holdings::kUnsure && !changing(held.first) && listed(held.first) == nullptr;
  });
  for (const auto& [name, serial] : holdings.adapters_) {
    const Change* wanted = find(name);
    if (!changing(name) && listed(name) != nullptr && (wanted == nullptr || wanted->serial != serial))
      return Change::unload(name);
  }
  for (const Change& load : loads_) {
    if (changing(load.adapter) || holdings.refused_.contains(load.serial)) continue;
    const net::ListedModel* model = listed(load.adapter);
    if (model == nullptr) return load;
    if (load.inherited) holdings.adapters_.emplace(load.adapter, load.serial);
    // Someone else loaded it, so the name may stand for other weights. A published version's name cannot.
    if (!holdings.adapters_.contains(load.adapter) && !model->version) return Change::unload(load.adapter);
  }
  if (holdings.owes_reset_) return bare(Change::Kind::kResetCache, "/reset_prefix_cache");
  return std::nullopt;
}

}  // namespace noria::router
