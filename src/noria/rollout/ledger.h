#pragma once

#include <cstdint>

#include "noria/metrics/record.h"

namespace noria::rollout {

// What became of every request for training, and of every token received. It counts from the start of the run.
struct Ledger {
  // Tokens: generated is the sum of the others.
  std::int64_t generated = 0;
  std::int64_t trained = 0;
  std::int64_t stale = 0;
  std::int64_t no_signal = 0;  // Unscored, masked, or with zero advantage.
  std::int64_t failed = 0;     // Aborted, malformed, or in a group whose rewards failed.
  std::int64_t pending = 0;

  // Sent is the sum of the others.
  struct Requests {
    std::int64_t sent = 0;
    std::int64_t completed = 0;
    std::int64_t failed = 0;     // An error, a lost connection or a reply that is not a whole completion.
    std::int64_t cancelled = 0;  // Given up here, so that its tokens never arrived: stale, timed out or cut off.
    std::int64_t open = 0;
  };
  Requests requests{};

  // When a run ends, its pending tokens are lost and count as stale, and its open requests are cancelled.
  Ledger settled() const;

  // As `tokens/...` and `requests/...`.
  metrics::Record record() const;
  // A figure that the record lacks is 0.
  static Ledger of(const metrics::Record& record);
};

}  // namespace noria::rollout
