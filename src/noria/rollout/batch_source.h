#pragma once

#include <optional>

#include "noria/base/time.h"
#include "noria/rollout/batch.h"

namespace noria::rollout {

// What the step loop trains on. Any thread may call it.
class BatchSource {
 public:
  virtual ~BatchSource() = default;

  // Nothing if the time ran out or the source is stopped. Throws the cause if it has failed.
  virtual std::optional<Batch> next_batch(std::optional<Seconds> timeout) = 0;
  // The trainer's weights are now this version.
  virtual void set_version(Version version) = 0;
  virtual bool stopped() const = 0;
};

}  // namespace noria::rollout
