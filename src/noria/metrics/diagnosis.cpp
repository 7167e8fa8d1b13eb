#include "noria/metrics/diagnosis.h"

#include <fmt/format.h>

#include <algorithm>

#include "noria/metrics/evidence.h"

namespace noria::metrics {
namespace {

using enum Bottleneck;

constexpr std::size_t kFewestRecords = 5;
constexpr double kShortestBlock = 4;
constexpr double kLongestBlock = 32;
constexpr std::size_t kSustainedBlocks = 3;
constexpr std::size_t kJudgedBlocks = 12;

// Records from `begin` up to `end`.
struct Stretch {
  std::size_t begin = 0;
  std::size_t end = 0;
  Bottleneck bottleneck = kUnknown;
  bool steady = true;

  std::size_t size() const { return end - begin; }
};

class Doctor {
 public:
  Doctor(Window steps, const Setup& setup, double sync_steps) : steps_(steps), setup_(setup), sync_steps_(sync_steps) {
    // Waits come in a pattern that repeats with the syncs, or with the whole staleness window if that is what binds.
    const double span = value(steps.back(), "step") - value(steps.front(), "step");
    const double steps_a_record = std::fmax(1, span / (std::ssize(steps) - 1));
    const double period = known_or(sync_steps_, 1) * (known_or(setup.max_staleness, 0) + 1);
    const double cycle = std::clamp(std::round(known_or(period / steps_a_record, 1)), 1.0, kLongestBlock);
    block_ = static_cast<std::size_t>(cycle * std::ceil(kShortestBlock / cycle));

    // The first step fills the pipeline, and the last ones of a run drain it.
    if (steps_.size() > kFewestRecords) steps_ = steps_.subspan(1);
    const std::size_t least = std::max(kFewestRecords, steps_.size() * 3 / 4);
    while (steps_.size() > least && value(steps_.back(), "step") > setup.max_steps - period)
      steps_ = steps_.first(steps_.size() - 1);
  }

  Diagnosis diagnose(std::vector<Phase> earlier = {}) const {
    const std::vector<Stretch> stretches = phases();
    const Figures latest = figures(stretches.back());
    Diagnosis diagnosis{.bottleneck = judge(latest), .phases = std::move(earlier)};
    for (const Stretch& stretch : stretches) {
      const Bottleneck bottleneck = &stretch == &stretches.back() ? diagnosis.bottleneck : stretch.bottleneck;
      if (diagnosis.phases.empty() || diagnosis.phases.back().bottleneck != bottleneck)
        diagnosis.phases.push_back({bottleneck, value(steps_[stretch.begin], "step")});
      diagnosis.phases.back().last_step = value(steps_[stretch.end - 1], "step");
    }
    const Stretch early = stretches.size() > 1 ? stretches[stretches.size() - 2] : Stretch{0, (steps_.size() + 3) / 4};
    diagnosis.summary = summary(diagnosis.bottleneck, latest);
    diagnosis.evidence = evidence(latest, figures(early), setup_);
    if (diagnosis.phases.size() > 1) {
      diagnosis.evidence.push_back(fmt::format("The bottleneck moved from {} to {} at about step {:.0f}.",
                                               name(diagnosis.phases.end()[-2].bottleneck), name(diagnosis.bottleneck),
                                               diagnosis.phases.back().first_step));
    }
    diagnosis.advice = advise(diagnosis.bottleneck, latest, setup_);
    diagnosis.missing = missing(diagnosis.bottleneck, latest, setup_);
    diagnosis.figures = {{"first_step", latest.first_step},
                         {"last_step", latest.last_step},
                         {"step_s", latest.step},
                         {"rollout_wait_s", latest.wait},
                         {"compute_s", latest.compute},
                         {"weight_sync_s", latest.sync},
                         {"version_lag_s", latest.explains_admission ? latest.lag : NAN},
                         {"inflight", latest.inflight},
                         {"inflight_cap", latest.cap},
                         {"replicas", latest.replicas},
                         {"generated_tok_s", latest.tokens_per_s},
                         {"score_s", latest.score},
                         {"queue", latest.queue},
                         {"staleness", latest.staleness}};
    std::erase_if(diagnosis.figures, [](const auto& entry) { return !known(entry.second); });
    return diagnosis;
  }

 private:
  Figures whole(std::size_t begin, std::size_t end) const {
    return Figures::of(steps_.subspan(begin, end - begin), setup_, sync_steps_);
  }

  // Of the end of a stretch. One that is not steady may owe its means to a single slow step, so that is left out.
  Figures figures(const Stretch& stretch) const {
    const std::size_t size = std::min(stretch.size(), kJudgedBlocks * block_);
    History records(steps_.begin() + stretch.end - size, steps_.begin() + stretch.end);
    if (!stretch.steady && !(setup_.max_staleness > 0 && size >= 2 * block_)) {
      const auto wait = [](const Record& record) { return known_or(value(record, "perf/rollout_wait_s"), 0); };
      records.erase(std::ranges::max_element(records, {}, wait));
    }
    Figures result = Figures::of(records, setup_, sync_steps_);
    if (!known(result.saturated_share) && more_requests_gave_nothing(result, stretch.end - size))
      result.saturated_share = 1;
    return result;
  }

  // Whether, in the blocks before `end`, the same replicas made as many tokens with far fewer requests.
  bool more_requests_gave_nothing(const Figures& now, std::size_t end) const {
    std::vector<double> rates;
    for (; end >= block_; end -= block_) {
      const Figures then = whole(end - block_, end);
      if (starved(then) == true && 1.5 * then.inflight <= now.inflight && known(then.tokens_per_s))
        rates.push_back(then.tokens_per_s);
    }
    return rates.size() >= kSustainedBlocks && now.tokens_per_s < 1.1 * median(rates);
  }

  // Runs of blocks with one verdict. Blocks are counted from the end, so that the latest is whole.
  std::vector<Stretch> runs() const {
    std::vector<Stretch> found;
    double inflight = NAN;
    for (std::size_t begin = steps_.size() % block_; begin < steps_.size(); begin += block_) {
      const Figures block = whole(begin, begin + block_);
      const Bottleneck bottleneck = judge(block);
      // A cap that was raised starts a new run, so that the two can be compared.
      const bool raised = bottleneck == kInflightCap && block.inflight >= 1.25 * inflight;
      if (found.empty() || found.back().bottleneck != bottleneck || raised) found.push_back({begin, begin, bottleneck});
      found.back().end += block_;
      inflight = block.inflight;
    }
    return found;
  }

  std::vector<Stretch> phases() const {
    std::vector<Stretch> found;
    // Where the verdict keeps changing for long, the stretch is judged as a whole.
    const auto add_unsteady = [&](std::size_t end) {
      Stretch stretch{found.empty() ? 0 : found.back().end, end, kUnknown, false};
      if (stretch.size() < 2 * kSustainedBlocks * block_ && !(found.empty() && end == steps_.size())) return;
      stretch.bottleneck = judge(figures(stretch));
      found.push_back(stretch);
    };
    for (const Stretch& run : runs()) {
      if (run.bottleneck == kUnknown || run.size() < kSustainedBlocks * block_) continue;
      add_unsteady(run.begin);
      found.push_back(run);
    }
    add_unsteady(steps_.size());
    return found;
  }

  Window steps_;
  const Setup& setup_;
  double sync_steps_;
  std::size_t block_ = 0;
};

std::vector<Phase> phases_of_spans(History spans, const Setup& setup, double sync_steps) {
  if (spans.size() < kFewestRecords) return {};
  for (Record& span : spans) {
    if (const auto sync = span.find("perf/weight_sync_s"); sync != span.end()) sync->second *= known_or(sync_steps, 1);
  }
  return Doctor(spans, setup, sync_steps).diagnose().phases;
}

}  // namespace

Diagnosis diagnose(const History& history, const Setup& setup, const History& earlier) {
  const History steps = training_steps(history);
  Diagnosis diagnosis;
  if (steps.size() >= kFewestRecords) {
    const double sync_steps = sync_period(steps, setup);
    diagnosis = Doctor(steps, setup, sync_steps).diagnose(phases_of_spans(training_steps(earlier), setup, sync_steps));
  } else {
    diagnosis.summary = summary(kUnknown, {});
    diagnosis.missing = {
        fmt::format("more steps (the log has {}, and a verdict needs {})", steps.size(), kFewestRecords)};
  }
  if (diagnosis.bottleneck == kUnknown)
    diagnosis.evidence.push_back(fmt::format("Missing: {}.", fmt::join(diagnosis.missing, "; ")));
  return diagnosis;
}

}  // namespace noria::metrics
