#pragma once

#include <nlohmann/json.hpp>
#include <optional>

#include "noria/base/error.h"

namespace noria::model {

// An object of config.json. Its methods throw BadInput, naming the key.
class ConfigFile {
 public:
  explicit ConfigFile(nlohmann::json values) : values_(std::move(values)) {
    if (!values_.is_object()) throw BadInput("{} is not an object", values_.dump());
  }

  // For the keys that are left out. As in transformers, one that is null stays so.
  void defaults(const char* object) {
    const nlohmann::json values = nlohmann::json::parse(object);
    values_.insert(values.begin(), values.end());
  }
  void set(const char* key, nlohmann::json value) { values_[key] = std::move(value); }
  // Another object's keys replace these.
  void update(const ConfigFile& other) { values_.update(other.values_); }

  // Null counts as absent.
  bool has(const char* key) const { return values_.contains(key) && !values_[key].is_null(); }
  bool empty() const { return values_.empty(); }

  template <class T>
  std::optional<T> find(const char* key) const {
    if (!has(key)) return std::nullopt;
    try {
      return values_[key].get<T>();
    } catch (const nlohmann::json::type_error&) {
      throw BadInput("{} has the wrong type: {}", key, values_[key].dump());
    }
  }
  template <class T>
  T get(const char* key) const {
    if (!has(key)) throw BadInput("{} must be given", key);
    return *find<T>(key);
  }
  bool flag(const char* key) const { return find<bool>(key).value_or(false); }

  std::int64_t size(const char* key, std::int64_t fallback = 0) const {
    constexpr std::int64_t kMost = 1 << 24;
    const std::int64_t size = find<std::int64_t>(key).value_or(fallback);
    if (size < 1 || size > kMost) throw BadInput("{} must be given, from 1 to {}", key, kMost);
    return size;
  }

  // Empty if it is absent.
  ConfigFile section(const char* key) const { return ConfigFile(has(key) ? values_[key] : nlohmann::json::object()); }

  // It may also be absent.
  void require(const char* key, const nlohmann::json& supported) const {
    if (has(key) && values_[key] != supported) {
      throw BadInput("{} = {} is not supported, only {}", key, values_[key].dump(), supported.dump());
    }
  }

 private:
  nlohmann::json values_;
};

}  // namespace noria::model
