#pragma once

#include <cstdint>
#include <filesystem>
#include <fstream>
#include <mutex>

#include "noria/metrics/record.h"

namespace noria::metrics {

// Appends to a metrics.jsonl, one flat object a line. Any thread may call it.
class Log {
 public:
  // Creates the file and its folders if need be, and keeps the lines already there.
  explicit Log(std::filesystem::path path);

  // Writes and flushes {"step": step, ...}. JSON has no NaN or infinity, so such values are left out.
  void append(std::int64_t step, const Record& record);

 private:
  std::filesystem::path path_;
  std::mutex mutex_;
  std::ofstream file_;
};

}  // namespace noria::metrics
