#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "noria/base/time.h"

// When to ask a service again. No clock or socket is in here.
namespace noria::store {

// The pauses between the attempts of one request.
class Backoff {
 public:
  // `max_attempts` may be 0, for any number.
  Backoff(Seconds patience, std::size_t max_attempts) : patience_(patience), max_attempts_(max_attempts) {}

  // The pause after a failure, or nothing if it is time to give up. `chance` is uniform from 0 to 1. A pause that the
  // server has `asked` for does not use up the patience, for ten minutes in all: the Hub's quotas last five.
  std::optional<Seconds> after_failure(Seconds now, Seconds asked, double chance);
  // A transfer has moved on, so the next failure is a first one.
  void after_progress() { *this = Backoff(patience_, max_attempts_); }

 private:
  Seconds patience_;
  std::size_t max_attempts_;
  std::size_t failures_ = 0;
  Seconds first_failure_{};
  Seconds granted_{};
};

// What a header such as `RateLimit: "api";r=17;t=120` says.
struct Quota {
  std::uint64_t remaining = 0;
  Seconds renewed_in{};

  static std::optional<Quota> parse(std::string_view header);
  // At this interval one poller takes a tenth of what is left above a reserve, which is for the trainer.
  Seconds poll_interval() const;
};

}  // namespace noria::store
