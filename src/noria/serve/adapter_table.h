#pragma once

#include <functional>
#include <list>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "noria/serve/job.h"
#include "noria/serve/model_runner.h"
#include "noria/serve/options.h"
#include "noria/weights/checkpoint.h"
#include "noria/weights/hash.h"

namespace noria::serve {

// The adapters that a replica serves, by name. Any thread may call it; reading and parsing hold no lock.
//
// At most max_loras of each origin stay in memory. The oldest from the bucket loses its name. The least recently used
// of those loaded by path keeps its name, as in vLLM, and is read again when it is next needed.
class AdapterTable {
 public:
  struct Entry {
    std::string name;
    // Empty for an adapter from the bucket.
    std::string path;
    // Its weights are null while it is out of memory.
    ServedAdapter adapter;
    Hash content_hash{};
  };

  // `on_retired` gets the serial of each adapter that will take no new job.
  AdapterTable(ModelRunner& runner, const Options& options, std::function<void(std::uint64_t)> on_retired);

  // Both replace an adapter of that name, and change nothing if they throw.
  void add_version(const std::string& name, Version version, const Files& files);
  void load(const std::string& name, const std::string& path);
  // Reads an adapter that is out of memory. Throws Corrupt if its files have changed since it was loaded.
  ServedAdapter reload(const Entry& entry);
  bool remove(const std::string& name);

  // The one in Options::adapter.
  const std::optional<ServedAdapter>& own() const { return own_; }
  // Counts as a use.
  std::optional<Entry> find(const std::string& name);
  // Of those from the bucket.
  std::optional<Entry> newest() const;
  std::vector<Entry> entries() const;

 private:
  std::shared_ptr<const LoadedAdapter> parse(const Files& files) const;
  void insert(Entry entry);
  void evict();
  std::list<Entry>::iterator named(const std::string& name);

  ModelRunner& runner_;
  std::int64_t max_loras_;
  std::int64_t max_lora_rank_;
  std::function<void(std::uint64_t)> on_retired_;
  mutable std::mutex mutex_;
  // Next to be evicted first.
  std::list<Entry> entries_;
  std::uint64_t serials_ = 0;
  std::optional<ServedAdapter> own_;
};

}  // namespace noria::serve
