#pragma once

#include <array>
#include <bitset>
#include <map>

#include "noria/base/error.h"
#include "noria/store/bucket.h"
#include "noria/sync/manifest.h"
#include "simulated_time.h"

namespace noria::testing {

enum Fault {
  // These leave damage in the bucket.
  kLostWrite,
  kCutWrite,
  kCorruptWrite,
  kRepeatedWrite,  // It arrives a second time, perhaps after it has been pruned.
  kRot,            // An object is altered or vanishes long after it was written.
  // These pass.
  kLate,  // Replicas see an object late, then short, and a listing later still.
  kBadRead,
  kOutage,
  kLostAcknowledgement,
  kFullDisk,
  kLostNudge,
  kFalseNudge,
  kReplicaRestart,
  kTrainerRestart,
  kFencedWrite,  // A trainer is replaced while its write is on the way, which lands later.
  kFaultKinds,
};
using FaultCounts = std::array<int, kFaultKinds>;

// Each schedule has a random choice of the faults, at a rate of its own.
class Faults {
 public:
  Faults(unsigned seed, FaultCounts& counts) : random_(seed), counts_(counts) {
    enabled_ = random_();
    if (random_() % 4 == 0) enabled_ = enabled_ >> kLate << kLate;
    rate_ = uniform(0.01, 0.15);
  }

  bool strikes(Fault fault, double weight = 1) {
    if (ended_ || !enabled_[fault] || uniform(0, 1) > rate_ * weight) return false;
    ++counts_[fault];
    struck_.set(fault);
    return true;
  }

  void end() { ended_ = true; }
  bool has_struck(Fault fault) const { return struck_[fault]; }
  bool left_damage() const { return struck_ != struck_ >> kLate << kLate; }
  std::size_t below(std::size_t limit) { return random_() % limit; }
  double uniform(double low, double high) { return std::uniform_real_distribution(low, high)(random_); }

  void cut(std::string& content) { content.resize(below(content.size() + 1) * 9 / 10); }
  void flip(std::string& content) {
    if (!content.empty()) content[below(content.size())] ^= static_cast<char>(1 << below(8));
  }

 private:
  std::mt19937 random_;
  FaultCounts& counts_;
  std::bitset<kFaultKinds> enabled_;
  std::bitset<kFaultKinds> struck_;
  double rate_ = 0;
  bool ended_ = false;
};

// The objects, and the writes that are still on their way.
struct SimulatedStore {
  struct Object {
    std::string content;
    // For a mount.
    Seconds shown_at{};
    Seconds whole_at{};
    Seconds listed_at{};
  };

  void land_delayed_writes() {
    for (; !delayed.empty() && delayed.begin()->first <= time.now(); delayed.erase(delayed.begin())) {
      objects.try_emplace(delayed.begin()->second.first, Object{delayed.begin()->second.second});
    }
  }

  void rot() {
    if (objects.empty()) return;
    const auto victim = std::next(objects.begin(), static_cast<long>(faults.below(objects.size())));
    if (victim->first == kRunKey) return;
    if (faults.below(2) == 0) return faults.flip(victim->second.content);
    objects.erase(victim);
  }

  SimulatedTime& time;
  Faults& faults;
  std::map<std::string, Object> objects{};
  std::multimap<Seconds, std::pair<std::string, std::string>> delayed{};
};

// One process's way to the store. Every call takes time, before and after it takes effect.
class SimulatedBucket final : public Bucket {
 public:
  SimulatedBucket(SimulatedStore& store, bool is_mount) : store_(store), faults_(store.faults), is_mount_(is_mount) {}

  std::string url() const override { return "simulated"; }
  Seconds poll_interval() const override { return Seconds(3); }

  bool put(const std::string& key, const ByteSource& source) override {
    travel();
    if (faults_.strikes(kFullDisk, 0.2)) throw Error("no space left");
    std::string content;
    source([&](Bytes piece) { content += text_of(piece); });
    const auto land_later = [&] { store_.delayed.insert({later(20), {key, content}}); };
    if (key != kRunKey && faults_.strikes(kFencedWrite, 0.5)) {
      land_later();
      killed = true;
      travel();
    }
    if (store_.objects.contains(key)) return false;
    if (faults_.strikes(kRepeatedWrite)) land_later();
    // The claim is written once, and nothing could mend it.
    const bool can_suffer = key != kRunKey;
    if (can_suffer && faults_.strikes(kCutWrite)) faults_.cut(content);
    if (can_suffer && faults_.strikes(kCorruptWrite)) faults_.flip(content);
    SimulatedStore::Object object{std::move(content)};
    if (faults_.strikes(kLate, 3)) object = {std::move(object.content), later(5), later(10), later(30)};
    if (!can_suffer || !faults_.strikes(kLostWrite)) store_.objects[key] = std::move(object);
    travel();
    return !faults_.strikes(kLostAcknowledgement);
  }

  void get(const std::string& key, const ByteSink& sink) override {
    travel();
    auto found = store_.objects.find(key);
    if (found == store_.objects.end() || is_hidden(found->second.shown_at)) throw NotFound("there is no {}", key);
    // A bad read gives the object before this one, or a cut or altered copy.
    const std::size_t mishap = faults_.strikes(kBadRead) ? 1 + faults_.below(3) : 0;
    if (mishap == 1 && found != store_.objects.begin()) --found;
    std::string content = found->second.content;
    if (mishap == 2 || is_hidden(found->second.whole_at)) faults_.cut(content);
    if (mishap == 3) faults_.flip(content);
    const std::size_t half = content.size() / 2;
    sink(bytes_of(content).first(half));
    travel();
    sink(bytes_of(content).subspan(half));
  }

  std::vector<std::string> list(const std::string& folder) override {
    travel();
    std::vector<std::string> keys;
    for (auto entry = store_.objects.lower_bound(folder + '/');
         entry != store_.objects.end() && entry->first.starts_with(folder); ++entry) {
      if (!is_hidden(entry->second.listed_at)) keys.push_back(entry->first);
    }
    travel();
    return keys;
  }

  void remove(const std::string& key) override {
    travel();
    store_.objects.erase(key);
  }

  // The process has died, and nothing that its code still does has any effect.
  bool killed = false;

 private:
  Seconds later(double most_s) { return store_.time.now() + Seconds(faults_.uniform(0, most_s)); }
  bool is_hidden(Seconds until) const { return is_mount_ && store_.time.now() < until; }

  void travel() {
    if (!killed) store_.time.pass(Seconds(faults_.uniform(0.005, 0.1)));
    store_.land_delayed_writes();
    if (killed) throw Retryable("killed");
    if (faults_.strikes(kOutage, 0.1)) throw Retryable("the bucket is down");
  }

  SimulatedStore& store_;
  Faults& faults_;
  const bool is_mount_;
};

}  // namespace noria::testing
