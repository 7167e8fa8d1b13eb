#include "noria/net/prometheus.h"

#include <fmt/core.h>

#include <utility>

namespace noria::net {

std::string metric_label(std::string_view name, std::string_view value) {
  std::string text = fmt::format("{}=\"", name);
  for (const char c : value) {
    if (c == '\\' || c == '"' || c == '\n') text += '\\';
    text += c == '\n' ? 'n' : c;
  }
  return text + '"';
}

std::string metric_type_line(std::string_view name) {
  return fmt::format("# TYPE {} {}\n", name, name.ends_with("_total") ? "counter" : "gauge");
}

Response metrics_response(std::string text) {
  return {.headers = {{"content-type", "text/plain; version=0.0.4; charset=utf-8"}}, .body = std::move(text)};
}

}  // namespace noria::net
