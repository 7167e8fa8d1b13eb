#pragma once

#include <fmt/core.h>

#include <string>
#include <string_view>

#include "noria/base/numbers.h"
#include "noria/net/message.h"

// An answer that keeps its connection busy while it is worked out, so that no gateway cuts it as idle.
// docs/router.md specifies it. Private to net/.
namespace noria::net {

// In a request, the milliseconds of silence after which the server is to begin one.
inline constexpr std::string_view kHeartbeatHeader = "x-noria-heartbeat-ms";
inline constexpr std::string_view kLateAnswerType = "application/x-noria-late";

inline Headers late_answer_headers() {
  return {{"content-type", std::string(kLateAnswerType)},
          {"cache-control", "no-store, no-transform"},
          {"x-accel-buffering", "no"}};
}

// It follows the heartbeats, which are empty lines, and the real body follows it.
inline std::string late_status_line(int status, const Headers& headers) {
  return fmt::format("{} {}\n", status, header(headers, "content-type"));
}

// Leaves any other response as it is. Returns false if the real answer is missing.
inline bool unwrap_late_answer(Response& response) {
  if (header(response.headers, "content-type") != kLateAnswerType) return true;
  const std::string_view body = response.body;
  const std::size_t start = body.find_first_not_of('\n'), end = body.find('\n', start);
  if (end == std::string_view::npos || end - start < 4) return false;
  const std::optional<int> status = parse_whole<int>(body.substr(start, 3));
  if (!status) return false;
  response.status = *status;
  response.headers = {{"content-type", std::string(body.substr(start + 4, end - start - 4))}};
  response.body.erase(0, end + 1);
  return true;
}

}  // namespace noria::net
