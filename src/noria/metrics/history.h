#pragma once

#include <cmath>
#include <span>
#include <string>
#include <vector>

#include "noria/metrics/record.h"

// Throughout the reading of logs, NaN means "not known", so that a comparison with a missing figure is false.
namespace noria::metrics {

// A run's records in order. Each has a `step`, and may stand for several steps.
using History = std::vector<Record>;
using Window = std::span<const Record>;

// What is known of a run besides its log.
struct Setup {
  double replicas = NAN;
  double max_inflight = NAN;  // -1 if it tunes itself.
  double queue_maxsize = NAN;
  double max_staleness = NAN;
  double weight_sync_steps = NAN;
  double max_steps = NAN;
  double samples_per_step = NAN;
  double num_generations = NAN;
  double token_budget = NAN;
  double gradient_checkpointing = NAN;
  double save_steps = NAN;
  double eval_steps = NAN;
  bool replica_urls = false;   // The run does not start its replicas.
  bool shared_device = false;  // The trainer and the replicas compute on the same cores.
  std::string inflight_setting = "max_inflight_tasks";
};

inline bool known(double value) { return std::isfinite(value); }
inline double known_or(double value, double otherwise) { return known(value) ? value : otherwise; }

double value(const Record& record, const std::string& name);
// Those that are known, in order.
std::vector<double> values(Window window, const std::string& name);
double mean(std::span<const double> values);
double mean(Window window, const std::string& name);
double median(std::vector<double> values);

// The records of training steps, without evaluations and summaries.
History training_steps(const History& history);

// The steps between syncs: the setting, or else the spacing of the records that have a sync. Not known if all have
// one, since a record may stand for several steps or repeat the last sync's time.
double sync_period(Window steps, const Setup& setup);

}  // namespace noria::metrics
