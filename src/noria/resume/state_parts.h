#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "noria/base/mapping.h"
#include "noria/store/bucket.h"
#include "noria/sync/manifest.h"
#include "noria/weights/safetensors.h"

// The state of a trainer whose ranks each store a part of it: a run of every tensor's rows.
namespace noria::resume {

// Of a state's file, and of each of its parts.
Metadata state_metadata(std::int64_t steps);

// Counts from 0.
std::string part_file(std::size_t index, std::size_t count);

// One rank's part, in a scratch file. Without scratch space it is no copy, and the tensors must stay as they are until
// upload() has returned.
class StatePart {
 public:
  StatePart(std::vector<TensorView> tensors, std::int64_t steps);

  bool is_copy() const { return copy_.owner != nullptr; }
  ObjectRef upload(Bucket& bucket, const std::string& folder, const std::string& file, bool read_back) const;

 private:
  void write(const ByteSink& sink) const;

  std::vector<TensorView> tensors_;
  std::int64_t steps_;
  Mapping<Bytes> copy_;
};

// A part that every rank has made.
struct HeldParts {
  // Has each rank store its own under this folder of the run's bucket, and returns once all have.
  std::function<std::vector<ObjectRef>(const std::string& folder, bool read_back)> upload;
  // On every rank.
  bool is_copy = true;
};
using PartSource = std::function<HeldParts()>;

// Into a scratch file. Throws NotFound or Corrupt.
Safetensors fetch_part(Bucket& bucket, const std::string& folder, const ObjectRef& part);
// The whole state's file, in a scratch file. Throws Corrupt if they do not fit together.
Mapping<Bytes> join_parts(const std::vector<Safetensors>& parts);

}  // namespace noria::resume
