#pragma once

#include <string>
#include <string_view>

#include "noria/net/message.h"

// What the replica and the router share of Prometheus's text format.
namespace noria::net {

// NAME="VALUE", with the value escaped.
std::string metric_label(std::string_view name, std::string_view value);

// The line that declares a metric: a counter if its name ends in _total, and otherwise a gauge.
std::string metric_type_line(std::string_view name);

Response metrics_response(std::string text);

}  // namespace noria::net
