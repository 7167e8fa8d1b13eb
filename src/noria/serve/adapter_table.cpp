#include "noria/serve/adapter_table.h"

#include <algorithm>

#include "noria/base/error.h"
#include "noria/model/peft.h"

namespace noria::serve {
namespace {

Hash hash_of(const Files& files) {
  Hasher hasher;
  for (const auto& [name, content] : files) hasher.update(bytes_of(content));
  return hasher.finish();
}

}  // namespace

AdapterTable::AdapterTable(ModelRunner& runner, const Options& options, std::function<void(std::uint64_t)> on_retired)
    : runner_(runner),
      max_loras_(options.max_loras),
      max_lora_rank_(options.max_lora_rank),
      on_retired_(std::move(on_retired)) {
  if (max_loras_ < 1) throw BadInput("max_loras must be at least 1");
  if (!options.adapter.empty()) own_ = {runner.load_adapter(model::read_peft_folder(options.adapter)), ++serials_, 0};
}

std::shared_ptr<const LoadedAdapter> AdapterTable::parse(const Files& files) const {
  auto adapter = runner_.load_adapter(files);
  if (adapter->rank > max_lora_rank_) {
    throw BadInput("LoRA rank {} is greater than max_lora_rank {}", adapter->rank, max_lora_rank_);
  }
  return adapter;
}

void AdapterTable::add_version(const std::string& name, Version version, const Files& files) {
  insert({name, "", {parse(files), 0, version}});
}

void AdapterTable::load(const std::string& name, const std::string& path) {
  const Files files = model::read_peft_folder(path);
  const Hash hash = hash_of(files);
  insert({name, path, {parse(files), 0, std::nullopt}, hash});
}

ServedAdapter AdapterTable::reload(const Entry& entry) {
  if (const auto now = find(entry.name); now && now->adapter.weights) return now->adapter;
  const Files files = model::read_peft_folder(entry.path);
  if (hash_of(files) != entry.content_hash) {
    throw Corrupt("the files of the adapter {} in {} have changed since it was loaded", entry.name, entry.path);
  }
  const auto weights = parse(files);
  const std::lock_guard lock(mutex_);
  // A serial of its own: jobs may still hold the copy that was evicted.
  ServedAdapter adapter{weights, ++serials_, std::nullopt};
  if (const auto now = named(entry.name); now != entries_.end() && now->adapter.serial == entry.adapter.serial) {
    now->adapter = adapter;
    evict();
  }
  return adapter;
}

void AdapterTable::insert(Entry entry) {
  const std::lock_guard lock(mutex_);
  if (const auto old = named(entry.name); old != entries_.end()) {
    on_retired_(old->adapter.serial);
    entries_.erase(old);
  }
  entry.adapter.serial = ++serials_;
  entries_.push_back(std::move(entry));
  evict();
}

void AdapterTable::evict() {
  for (const bool from_bucket : {true, false}) {
    const auto resident = [&](const Entry& e) { return e.path.empty() == from_bucket && e.adapter.weights; };
    if (std::ranges::count_if(entries_, resident) <= max_loras_) continue;
    const auto oldest = std::ranges::find_if(entries_, resident);
    on_retired_(oldest->adapter.serial);
    oldest->adapter.weights.reset();
    if (from_bucket) entries_.erase(oldest);
  }
}

bool AdapterTable::remove(const std::string& name) {
  const std::lock_guard lock(mutex_);
  const auto entry = named(name);
  if (entry == entries_.end()) return false;
  on_retired_(entry->adapter.serial);
  entries_.erase(entry);
  return true;
}

std::optional<AdapterTable::Entry> AdapterTable::find(const std::string& name) {
  const std::lock_guard lock(mutex_);
  const auto entry = named(name);
  if (entry == entries_.end()) return std::nullopt;
  if (!entry->path.empty()) entries_.splice(entries_.end(), entries_, entry);
  return *entry;
}

std::optional<AdapterTable::Entry> AdapterTable::newest() const {
  const std::lock_guard lock(mutex_);
  const auto entry = std::ranges::max_element(entries_, {}, [](const Entry& each) { return each.adapter.version; });
  return entry != entries_.end() && entry->adapter.version ? std::optional(*entry) : std::nullopt;
}

std::vector<AdapterTable::Entry> AdapterTable::entries() const {
  const std::lock_guard lock(mutex_);
  return {entries_.begin(), entries_.end()};
}

std::list<AdapterTable::Entry>::iterator AdapterTable::named(const std::string& name) {
  return std::ranges::find(entries_, name, &Entry::name);
}

}  // namespace noria::serve
