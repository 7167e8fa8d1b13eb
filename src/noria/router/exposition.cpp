#include "noria/router/exposition.h"

#include <fmt/core.h>

#include <algorithm>
#include <charconv>
#include <cmath>

#include "noria/net/prometheus.h"

namespace noria::router {
namespace {

std::string_view take_line(std::string_view& text) {
  const std::string_view line = text.substr(0, text.find('\n'));
  text.remove_prefix(std::min(text.size(), line.size() + 1));
  return line;
}

struct Sample {
  std::string_view name;
  std::string_view labels;
  std::string_view text;
  double value;
};

std::optional<Sample> parse_sample(std::string_view line) {
  Sample sample{.name = line.substr(0, line.find_first_of("{ ")), .labels = {}, .text = {}, .value = 0};
  line.remove_prefix(sample.name.size());
  if (line.starts_with('{')) {
    const std::size_t end = line.rfind('}');
    if (end == std::string_view::npos) return std::nullopt;
    sample.labels = line.substr(1, end - 1);
    line.remove_prefix(end + 1);
  }
  line.remove_prefix(std::min(line.size(), line.find_first_not_of(" +")));
  const auto [end, error] = std::from_chars(line.data(), line.data() + line.size(), sample.value);
  if (error != std::errc()) return std::nullopt;
  sample.text = line.substr(0, end - line.data());
  return sample;
}

}  // namespace

std::vector<double> read_samples(std::string_view text, std::string_view name) {
  std::vector<double> values;
  while (!text.empty()) {
    const std::string_view line = take_line(text);
    if (!line.starts_with(name)) continue;
    const std::optional<Sample> sample = parse_sample(line);
    if (sample && sample->name == name && std::isfinite(sample->value)) values.push_back(sample->value);
  }
  return values;
}

Exposition::Family& Exposition::family(std::string_view name) {
  const auto [place, is_new] = places_.emplace(name, families_.size());
  if (is_new) families_.emplace_back();
  return families_[place->second];
}

void Exposition::add(const std::string& name, std::string_view help, double value, std::string_view labels) {
  Family& metric = family(name);
  metric.help = fmt::format("# HELP {} {}\n", name, help);
  metric.type = net::metric_type_line(name);
  metric.samples +=
      labels.empty() ? fmt::format("{} {}\n", name, value) : fmt::format("{}{{{}}} {}\n", name, labels, value);
}

void Exposition::merge(std::string_view text, std::string_view new_label) {
  constexpr std::size_t kKeyword = std::string_view("# TYPE ").size();
  const auto wanted = [](std::string_view name) {
    return name.starts_with("vllm:") || (name.starts_with("noria:") && !name.starts_with("noria:router_"));
  };
  std::string_view declared;  // A histogram's samples have its name and a suffix.
  while (!text.empty()) {
    const std::string_view line = take_line(text);
    if (line.starts_with("# HELP ") || line.starts_with("# TYPE ")) {
      declared = line.substr(kKeyword, line.find(' ', kKeyword) - kKeyword);
      if (!wanted(declared)) continue;
      Family& metric = family(declared);
      (line.starts_with("# HELP ") ? metric.help : metric.type) = fmt::format("{}\n", line);
    } else if (const std::optional<Sample> sample = wanted(line) ? parse_sample(line) : std::nullopt) {
      family(wanted(declared) && sample->name.starts_with(declared) ? declared : sample->name).samples +=
          fmt::format("{}{{{}{}{}}} {}\n", sample->name, new_label, sample->labels.empty() ? "" : ",", sample->labels,
                      sample->text);
    }
  }
}

std::string Exposition::str() const {
  std::string text;
  for (const Family& metric : families_) text.append(metric.help).append(metric.type).append(metric.samples);
  return text;
}

}  // namespace noria::router
