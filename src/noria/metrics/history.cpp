#include "noria/metrics/history.h"

#include <algorithm>
#include <numeric>

namespace noria::metrics {

double value(const Record& record, const std::string& name) {
  const auto found = record.find(name);
  return found == record.end() ? NAN : known_or(found->second, NAN);
}

std::vector<double> values(Window window, const std::string& name) {
  std::vector<double> found;
  for (const Record& record : window) {
    if (const double figure = value(record, name); known(figure)) found.push_back(figure);
  }
  return found;
}

double mean(std::span<const double> values) {
  return values.empty() ? NAN : std::accumulate(values.begin(), values.end(), 0.0) / std::ssize(values);
}

double mean(Window window, const std::string& name) { return mean(values(window, name)); }

double median(std::vector<double> values) {
  if (values.empty()) return NAN;
  const auto middle = values.begin() + std::ssize(values) / 2;
  std::ranges::nth_element(values, middle);
  return *middle;
}

History training_steps(const History& history) {
  const auto of_a_step = [](const Record::value_type& entry) {
    const std::string& name = entry.first;
    if (name == "perf/eval_s") return false;
    return name == "reward" || name == "loss" || name == "ratio" || name.starts_with("perf/") ||
           name.starts_with("rollout/") || name.starts_with("sample/") || name.starts_with("batch/");
  };
  History steps;
  for (const Record& record : history) {
    if (std::ranges::any_of(record, of_a_step)) steps.push_back(record);
  }
  return steps;
}

double sync_period(Window steps, const Setup& setup) {
  if (setup.weight_sync_steps >= 1) return setup.weight_sync_steps;
  std::vector<double> gaps;
  double last = NAN;
  std::size_t with_sync = 0;
  for (const Record& record : steps) {
    if (!(value(record, "perf/weight_sync_s") > 0)) continue;
    ++with_sync;
    if (value(record, "step") > last) gaps.push_back(value(record, "step") - last);
    last = value(record, "step");
  }
  const bool skips_records = 3 * with_sync < 2 * steps.size();
  if (!skips_records || with_sync == 0) return NAN;
  return gaps.empty() ? std::ssize(steps) : median(gaps);
}

}  // namespace noria::metrics
