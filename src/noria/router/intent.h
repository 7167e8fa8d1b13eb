#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "noria/net/message.h"
#include "noria/net/model_list.h"

// What clients have asked of the whole fleet, and how one replica gets there. Nothing here has sockets or a clock.
namespace noria::router {

// A call that every replica must take.
struct Change {
  enum class Kind { kLoad, kUnload, kPause, kResume, kResetCache };

  Kind kind;
  net::Request request;
  std::string adapter{};
  std::uint64_t serial = 0;  // Tells a load from an earlier one under the same name.
  bool inherited = false;    // A load from before the router's start. A replica that refuses it serves without it.

  static Change unload(const std::string& adapter);
};

// What the router knows of the changes that one replica has taken.
class Holdings {
 public:
  static constexpr int kNoAnswer = 0;

  // Takes the HTTP status of the replica's answer.
  void record(const Change& change, int status);
  // The replica may have restarted. Its model list will tell which adapters it kept, but not whether it is paused.
  void doubt();

 private:
  friend class Intent;
  // In place of a serial: a load that got no answer and may yet take effect, and one that was not the router's.
  static constexpr std::uint64_t kUnsure = 0;
  static constexpr std::uint64_t kForeign = UINT64_MAX;

  std::map<std::string, std::uint64_t> adapters_;
  std::set<std::uint64_t> refused_;  // The serials of inherited loads.
  std::optional<bool> paused_ = false;
  bool owes_reset_ = false;
};

class Intent {
 public:
  // Between begin() and end(), an adapter is nobody's to ask for, and no replica is brought in line with it.
  void begin(const std::string& adapter) { changing_.insert(adapter); }
  void end(const std::string& adapter) { changing_.erase(adapter); }
  bool changing(const std::string& adapter) const { return changing_.contains(adapter); }

  std::uint64_t next_serial() { return ++last_serial_; }
  void want(Change load) { loads_.push_back(std::move(load)); }
  // Wants the adapters that a replica had loaded by path when the router started.
  void inherit(const std::vector<net::ListedModel>& models);
  void forget(const std::string& adapter);
  bool has_unloaded() const { return has_unloaded_; }
  bool wants(const std::string& adapter) const { return find(adapter) != nullptr; }
  std::size_t adapters() const { return loads_.size(); }

  // The same for a pause or a resume. The one that began last holds, unless no replica took it.
  void begin_switch(const Change& change);
  void end_switch(const Change& change, bool taken);
  bool paused() const { return pause_.has_value(); }

  // Of the base model, for clients whose requests name no version.
  void set_least_version(Version version) { least_version_ = version; }
  Version least_version() const { return least_version_; }

  // Whether a replica that has just started has all that it needs.
  bool blank() const { return loads_.empty() && !pause_ && least_version_ == 0; }

  // The next call that a replica with these models needs, or none if it may take requests.
  std::optional<Change> next_step(Holdings& holdings, const std::vector<net::ListedModel>& models) const;

 private:
  const Change* find(const std::string& adapter) const;

  std::uint64_t last_serial_ = 0;
  std::vector<Change> loads_;  // Oldest first, as a replica's cache of adapters expects them.
  std::set<std::string> changing_;
  std::optional<Change> pause_;
  bool has_unloaded_ = false;
  int switching_ = 0;
  Version least_version_ = 0;
};

}  // namespace noria::router
