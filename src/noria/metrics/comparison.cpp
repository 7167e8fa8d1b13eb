#include "noria/metrics/comparison.h"

#include <fmt/format.h>

#include <algorithm>
#include <boost/math/distributions/students_t.hpp>

#include "noria/metrics/figures.h"

namespace noria::metrics {
namespace {

constexpr double kHour = 3600;
constexpr double kSame = 0.02;

// The totals up to one record.
struct Point {
  double seconds = 0;
  double replica_seconds = 0;
  double samples = 0;
  double tokens = 0;
  double reward = NAN;
};

// A record that lacks a figure is taken to be like the others.
std::vector<Point> accumulate(Window steps, const Run& run) {
  const Figures all = Figures::of(steps, run.setup, sync_period(steps, run.setup));
  const double logged_step = mean(steps, "perf/step_s");
  const double tokens = known_or(all.trained_tokens, all.samples * mean(steps, "completions/mean_length"));
  const bool has_clock = values(steps, "time").size() == steps.size();
  std::vector<Point> points;
  Point total;
  double last_step = 0;
  for (const Record& record : steps) {
    const double count = std::fmax(0, value(record, "step") - last_step);
    last_step += count;
    const double each = known_or(value(record, "perf/step_s") * all.step / logged_step, all.step);
    const double seconds = has_clock ? value(record, "time") - total.seconds : count * each;
    total.seconds += seconds;
    total.replica_seconds +=
        seconds * known_or(value(record, "replicas/up"), known_or(run.setup.replicas, all.replicas));
    total.samples += count * known_or(value(record, "batch/samples_per_step"), all.samples);
    total.tokens += count * known_or(value(record, "batch/trained_tokens_per_step"), tokens);
    total.reward = value(record, "reward");
    points.push_back(total);
  }
  // TRL's own total also holds what happened between the steps.
  const std::vector<double> runtime = values(run.history, "train_runtime");
  if (runtime.empty()) return points;
  for (std::size_t i = 0; i < points.size(); ++i) {
    Point& point = points[i];
    point.seconds = runtime.back() * known_or(point.seconds / total.seconds, (i + 1.0) / points.size());
    point.replica_seconds = point.seconds * all.replicas;
  }
  return points;
}

// The last tenth of a run gives its final reward, and a moving mean of that length shows when it reached one.
std::size_t smoothing(std::size_t rewards) { return std::min(rewards, std::max<std::size_t>(5, rewards / 10)); }

// Half of a 95% interval for the mean. Neighbouring steps are alike, so they count as fewer independent ones.
double margin(std::span<const double> rewards) {
  const double count = std::ssize(rewards);
  if (count < 3) return NAN;
  const double centre = mean(rewards);
  double squares = 0;
  double products = 0;
  for (std::size_t i = 0; i < rewards.size(); ++i) {
    squares += std::pow(rewards[i] - centre, 2);
    if (i > 0) products += (rewards[i] - centre) * (rewards[i - 1] - centre);
  }
  const double correlation = std::clamp(known_or(products / squares, 0), 0.0, 0.9);
  const double t = boost::math::quantile(boost::math::students_t(count - 1), 0.975);
  return t * std::sqrt(squares / (count - 1) / count * (1 + correlation) / (1 - correlation));
}

class Account {
 public:
  Account(const Run& run, const Prices& prices) : run_(run), prices_(prices), steps_(training_steps(run.history)) {
    if (!steps_.empty()) points_ = accumulate(steps_, run);
  }

  Record totals() const {
    if (points_.empty()) return {};
    const Point& end = points_.back();
    const std::vector<double> rewards = values(steps_, "reward");
    const auto final_rewards = std::span(rewards).last(smoothing(rewards.size()));
    const std::vector<double> held_out = values(run_.history, "eval/reward");
    return {{"steps", value(steps_.back(), "step")},
            {"wall_s", end.seconds},
            {"samples", end.samples},
            {"tokens", end.tokens},
            {"replicas", known_or(end.replica_seconds / end.seconds, run_.setup.replicas)},
            {"device_hours", spent(end, {1, 1})},
            {"cost", spent(end, prices_)},
            {"reward", mean(final_rewards)},
            {"reward_margin", margin(final_rewards)},
            {"eval_reward", held_out.empty() ? NAN : held_out.back()},
            {"staleness", mean(steps_, "sample/staleness_mean")}};
  }

  Record to_reach(double reward) const {
    const std::size_t length = smoothing(values(steps_, "reward").size());
    std::vector<double> rewards;
    for (const Point& point : points_) {
      if (!known(point.reward)) continue;
      rewards.push_back(point.reward);
      if (rewards.size() < length || !(mean(std::span(rewards).last(length)) >= reward - 1e-12)) continue;
      return {{"target_s", point.seconds},
              {"target_device_hours", spent(point, {1, 1})},
              {"target_cost", spent(point, prices_)}};
    }
    return {};
  }

 private:
  double spent(const Point& point, const Prices& prices) const {
    const double replicas = run_.setup.shared_device ? 0 : point.replica_seconds * prices.replica;
    return (point.seconds * run_.trainer_devices * prices.trainer + replicas) / kHour;
  }

  const Run& run_;
  const Prices& prices_;
  const History steps_;
  std::vector<Point> points_;
};

double tenths(double number) { return std::round(10 * number) / 10; }

// One later run against the first.
class Pair {
 public:
  Pair(const Run& first, const Record& a, const Run& later, const Record& b)
      : first_(first), later_(later), a_(a), b_(b) {}

  std::vector<std::string> differences() const {
    std::vector<std::string> found;
    const auto differs = [&](const char* figure, std::string_view what) {
      if (std::abs(ratio(figure) - 1) > kSame)
        found.push_back(
            fmt::format("{:.7g} {} against {:.7g}", tenths(value(b_, figure)), what, tenths(value(a_, figure))));
    };
    differs("replicas", "replicas");
    if (first_.trainer_devices != later_.trainer_devices)
      found.push_back(fmt::format("{:g} trainer devices against {:g}", later_.trainer_devices, first_.trainer_devices));
    differs("steps", "steps");
    differs("samples", "samples trained");
    if (rewards_differ())
      found.push_back(fmt::format("a final reward of {:.3g} against {:.3g}", value(b_, "reward"), value(a_, "reward")));
    for (const auto& [setting, text] : later_.recipe) {
      const auto other = first_.recipe.find(setting);
      if (other != first_.recipe.end() && other->second != text)
        found.push_back(fmt::format("{} = {} against {}", setting, text, other->second));
    }
    return found;
  }

  std::vector<std::string> findings(double target) const {
    std::vector<std::string> ratios;
    const auto add = [&](double factor, std::string_view what) {
      if (known(factor)) ratios.push_back(fmt::format("{:.2f} times the {}", factor, what));
    };
    const char* bill = known(ratio("cost")) ? "cost" : "device_hours";
    const std::string money = known(ratio("cost")) ? "cost" : "device-hours";
    add(ratio("wall_s"), "wall time");
    add(ratio(bill), money);
    add(ratio("samples") / ratio(bill), fmt::format("samples for the same {}", money));
    add(ratio("target_s"), fmt::format("time to a reward of {:.3g}", target));
    add(ratio(std::string("target_") + bill), fmt::format("{} to that reward", money));
    std::vector<std::string> lines;
    if (!ratios.empty())
      lines.push_back(fmt::format("Against {}, {} has {}.", first_.name, later_.name, fmt::join(ratios, ", ")));
    const double gap = value(b_, "reward") - value(a_, "reward");
    if (known(gap + noise())) {
      lines.push_back(
          fmt::format("Their final rewards differ by {:+.3f} ± {:.3f}, which is {} the noise between steps. "
                      "Another seed would add noise of its own.",
                      gap, noise(), rewards_differ() ? "beyond" : "within"));
    }
    return lines;
  }

 private:
  double ratio(const std::string& figure) const { return value(b_, figure) / value(a_, figure); }
  double noise() const { return std::hypot(value(a_, "reward_margin"), value(b_, "reward_margin")); }
  bool rewards_differ() const { return std::abs(value(b_, "reward") - value(a_, "reward")) > noise() + 1e-9; }

  const Run& first_;
  const Run& later_;
  const Record& a_;
  const Record& b_;
};

}  // namespace

Comparison compare(const std::vector<Run>& runs, const Prices& prices, double target_reward) {
  Comparison comparison{.target_reward = target_reward};
  std::vector<Account> accounts;
  for (const Run& run : runs) {
    comparison.runs.push_back(accounts.emplace_back(run, prices).totals());
    if (!known(target_reward))
      comparison.target_reward = std::fmin(comparison.target_reward, value(comparison.runs.back(), "reward"));
  }
  for (std::size_t i = 0; i < runs.size(); ++i) {
    Record& totals = comparison.runs[i];
    totals.merge(accounts[i].to_reach(comparison.target_reward));
    std::erase_if(totals, [](const auto& entry) { return !known(entry.second); });
    if (i == 0) continue;
    const Pair pair(runs[0], comparison.runs[0], runs[i], totals);
    std::ranges::move(pair.findings(comparison.target_reward), std::back_inserter(comparison.findings));
    if (const std::vector<std::string> found = pair.differences(); !found.empty()) {
      comparison.differences.push_back(
          fmt::format("{} and {} are not like for like: {}.", runs[i].name, runs[0].name, fmt::join(found, "; ")));
    }
  }
  comparison.like_for_like = comparison.differences.empty();
  return comparison;
}

}  // namespace noria::metrics
