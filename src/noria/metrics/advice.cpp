#include "noria/metrics/advice.h"

#include <fmt/core.h>

#include <algorithm>
#include <functional>

namespace noria::metrics {
namespace {

using enum Bottleneck;

constexpr double kWorthwhile = 1.03;
// A stage with no more capacity than the next still makes it wait, because lengths vary.
constexpr double kHeadroom = 1.5;
constexpr double kPackedMfu = 25;
constexpr double kMostFromPacking = 4;
constexpr double kUsualTokenBudget = 16384;
// The config takes no more.
constexpr double kMostReplicas = 64;
constexpr double kMostStaleness = 1024;

double power_of_two_from(double least) { return std::exp2(std::ceil(std::log2(std::max(1.0, least)))); }
std::string whole(double number) { return known(number) ? fmt::format("{:.0f}", number) : "null"; }

// The seconds a step that each stage needs. They run side by side, so the slowest sets the pace. A change is predicted
// by scaling the stage that it touches.
struct Stages {
  double trainer = NAN;
  double replicas = NAN;
  double cap = NAN;
  double reward = NAN;
  // From a sync until the samples of that version are ready. The staleness limit gives that and the training of one
  // version's steps `window_steps` to fit in.
  double latency = NAN;
  double window_steps = NAN;
  double sync_steps = 1;

  double loop() const { return (latency + sync_steps * trainer) / window_steps; }
  double without_loop() const { return std::fmax(std::fmax(trainer, reward), std::fmax(replicas, cap)); }

  std::pair<double, Bottleneck> slowest() const {
    std::pair found(trainer, kTrainer);
    for (const auto& stage :
         {std::pair(cap, kInflightCap), {replicas, kGeneration}, {reward, kReward}, {loop(), kStaleness}}) {
      if (stage.first > found.first) found = stage;
    }
    return found;
  }
};

Stages measure(Bottleneck bottleneck, const Figures& f) {
  Stages stages{.trainer = f.trainer(), .sync_steps = known_or(f.sync_steps, 1)};
  if (!known(f.wait) && starved(f) == true) stages.trainer = f.compute + f.sync;
  if (f.explains_admission) {
    stages.replicas = f.saturated_share * f.step;
    if (!f.self_tuning) stages.cap = f.inflight / f.cap * f.step;
    if (f.score_wait >= 0.5 * f.score) stages.reward = f.groups * f.score;
    stages.window_steps = f.window_steps;
    stages.latency = f.lag + f.slowest_request + f.score;
  } else if (starved(f) == false) {
    // Generation was busy whenever it was not held back.
    const double busy = bottleneck == kBalanced ? f.step : f.backpressure > 0 ? f.step - f.backpressure : NAN;
    (pinned(f) && !saturated(f) ? stages.cap : stages.replicas) = busy > 0 ? busy : NAN;
  }
  if (starved(f) != true || sync_blocks_trainer(f)) return stages;

  // The bottleneck takes the whole step, whatever its parts add up to.
  if (bottleneck == kReward && rewards_pile_up(f)) {
    stages.reward = f.step;
  } else if (bottleneck == kInflightCap && pinned(f)) {
    stages.cap = f.step;
  } else if (bottleneck == kGeneration || !f.explains_admission) {
    stages.replicas = f.step;
    stages.latency = NAN;  // It holds the time queued on the replicas.
  } else {
    stages.latency = f.step * stages.window_steps - stages.sync_steps * stages.trainer;
  }
  return stages;
}

class Adviser {
 public:
  Adviser(Bottleneck bottleneck, const Figures& figures, const Setup& setup)
      : bottleneck_(bottleneck), f_(figures), setup_(setup), now_(measure(bottleneck, figures)) {}

  std::vector<Advice> advise() {
    if (bottleneck_ == kTrainer || bottleneck_ == kBalanced) speed_up_trainer();
    if (bottleneck_ == kGeneration) add_replicas();
    if (bottleneck_ == kInflightCap) pinned(f_) ? raise_cap() : raise_queue();
    if (bottleneck_ == kReward && rewards_pile_up(f_)) score_side_by_side();
    if (bottleneck_ == kSync) sync_blocks_trainer(f_) ? sync_less_often() : hide_lag();
    if (bottleneck_ == kStaleness || (bottleneck_ == kReward && !rewards_pile_up(f_) && f_.explains_admission))
      allow_staler();
    if (bottleneck_ == kReward && environment_is_slow(f_)) speed_up_environment();
    if (bottleneck_ == kReward && advice_.empty()) score_side_by_side();
    if (bottleneck_ != kUnknown) advice_.push_back(another_replica());
    return std::move(advice_);
  }

 private:
  void add_with_forecast(Advice advice, const Stages& after) {
    const auto [step, next] = after.slowest();
    advice.gain = std::max(f_.step / step, 1.0);
    advice.next = next;
    if (!known(advice.gain)) {
      advice.next = kUnknown;
    } else if (advice.gain < kWorthwhile) {
      advice.text += " The speed stays about the same.";
    } else {
      advice.text += fmt::format(" Expect {} {:.2f} times the speed ({:.3g} s a step). The next limit is {}.",
                                 advice.at_most ? "up to" : "about", advice.gain, step, name(next));
    }
    advice_.push_back(std::move(advice));
  }

  void offer(std::string setting, std::string value, const Stages& after, bool at_most, std::string_view why) {
    if (value == "null") return suggest(fmt::format("Raise {}: {}.", setting, why), after, at_most);
    std::string text = fmt::format("Set {} = {}: {}.", setting, value, why);
    add_with_forecast(
        {.setting = std::move(setting), .value = std::move(value), .at_most = at_most, .text = std::move(text)}, after);
  }

  // A change that is not a setting and a value.
  void suggest(std::string text, const Stages& after, bool at_most) {
    add_with_forecast({.value = "null", .at_most = at_most, .text = std::move(text)}, after);
  }

  void offer_saving(std::string setting, std::string value, double seconds, bool at_most, std::string_view why) {
    Stages after = now_;
    after.trainer -= seconds;
    offer(std::move(setting), std::move(value), after, at_most || !generation_is_measured(), why);
  }

  bool generation_is_measured() const { return !setup_.shared_device && known(std::fmax(now_.replicas, now_.cap)); }
  // Whether the replicas will take more requests as quickly as they take these.
  bool replicas_have_room() const { return !setup_.shared_device && f_.queued < 1; }

  void speed_up_trainer() {
    pack();
    if (f_.checkpointing && !(f_.memory_share > 0.5)) {
      offer_saving("gradient_checkpointing", "false", known_or(f_.recompute, known_or(f_.fwd, f_.fwd_bwd / 4)), false,
                   known(f_.memory_share)
                       ? fmt::format("checkpointing repeats the forward pass, and only {:.0f}% of the memory is in use",
                                     100 * f_.memory_share)
                       : "checkpointing repeats the forward pass to save memory, so check first that there is room");
    }
    if (f_.sync >= 0.1 * f_.step) sync_less_often();
    if (f_.checkpoint >= 0.1 * f_.step && setup_.save_steps > 0)
      offer_saving("save_steps", whole(4 * setup_.save_steps), 0.75 * f_.checkpoint, false, "saving holds the trainer");
    std::ranges::stable_sort(advice_, std::greater(), [](const Advice& advice) { return known_or(advice.gain, 0); });

    if (!f_.explains_admission && f_.queue_fill >= 0.5 && f_.staleness >= 1) shorten_queue();
    if (!advice_.empty()) return;
    Stages after = now_;
    after.trainer -= f_.compute / 2;
    suggest(
        "No setting is seen to waste the trainer's time, so it needs a faster device or more of them. This is the "
        "forecast for twice the arithmetic.",
        after, true);
  }

  void pack() {
    const bool unpacked = known(f_.samples_per_microbatch) ? f_.samples_per_microbatch < 2 : f_.mfu < 0.3 * kPackedMfu;
    if (!unpacked || f_.mfu >= kPackedMfu) return;
    double speedup = std::fmin(kPackedMfu / f_.mfu, kMostFromPacking);
    const double group = known_or(f_.samples / f_.groups, 8);
    if (f_.explains_admission) {
      // Noria computes a prompt once for each micro-batch that its group is spread over.
      const double prompts = f_.forwarded_tokens - f_.trained_tokens;
      speedup = f_.forwarded_tokens / (f_.trained_tokens + prompts * f_.samples_per_microbatch / group);
      if (!(speedup >= kWorthwhile)) return;
    }
    const double budget = known_or(std::fmax(group * f_.microbatch_tokens, 2 * setup_.token_budget), kUsualTokenBudget);
    offer_saving("token_budget", whole(power_of_two_from(budget)), f_.fwd_bwd * (1 - 1 / speedup), true,
                 "packing several samples into each micro-batch fills the device, if its memory allows");
  }

  void shorten_queue() {
    const double size = std::fmax(2 * f_.samples, std::floor(setup_.queue_maxsize / 3));
    if (size >= f_.queue) return;
    offer("queue_maxsize", whole(size), now_, false, "a shorter queue feeds the trainer as well, with less staleness");
  }

  // eval_steps must be a multiple of weight_sync_steps, so one of its divisors is taken if that is near.
  double fitting_evaluations(double sync_steps) const {
    if (!(setup_.eval_steps >= 1 && sync_steps >= 1 && sync_steps < 1e4)) return sync_steps;
    const int wanted = static_cast<int>(sync_steps);
    for (int steps = wanted; steps <= 2 * wanted; ++steps) {
      if (std::fmod(setup_.eval_steps, steps) == 0) return steps;
    }
    return setup_.eval_steps < sync_steps && setup_.eval_steps > now_.sync_steps ? setup_.eval_steps : sync_steps;
  }

  std::string with_evaluations(double sync_steps) const {
    if (!(std::fmod(setup_.eval_steps, std::round(sync_steps)) > 0)) return {};
    return fmt::format(". Set eval_steps = {:.0f} with it", std::ceil(setup_.eval_steps / sync_steps) * sync_steps);
  }

  void sync_less_often() {
    const double steps = known_or(f_.sync_steps, std::max(1.0, std::round(f_.sync_each / f_.sync)));
    // Until the sync is a tenth of the rest.
    const double wanted =
        std::clamp(power_of_two_from(10 * f_.sync / (now_.trainer - f_.sync)), 2.0, bottleneck_ == kSync ? 8.0 : 2.0);
    const double factor = fitting_evaluations(steps * wanted) / steps;
    Stages after = now_;
    after.trainer -= f_.sync * (1 - 1 / factor);
    after.sync_steps *= factor;
    after.window_steps *= factor;
    offer("weight_sync_steps", whole(steps * factor), after, !generation_is_measured(),
          "the trainer syncs less often, and samples are as many more steps old" + with_evaluations(steps * factor));
  }

  // The least factor on the staleness window, up to `most`, at which the loop no longer sets the pace.
  double widening(double most) const { return std::clamp(kHeadroom * now_.loop() / now_.without_loop(), 1.0, most); }

  void hide_lag() {
    Stages after = now_;
    after.sync_steps = fitting_evaluations(std::ceil(now_.sync_steps * std::max(2.0, widening(16))));
    after.window_steps = std::fmin(now_.window_steps * after.sync_steps / now_.sync_steps, f_.steps_in_queue);
    offer("weight_sync_steps", whole(after.sync_steps), after, setup_.shared_device,
          "each version then lasts until the next has come through the bucket, and samples are as many more steps old" +
              with_evaluations(after.sync_steps));
  }

  void allow_staler() {
    const double allowed = known_or(setup_.max_staleness, known_or(f_.staleness_max, 4));
    if (allowed >= kMostStaleness) return;
    Stages after = now_;
    if (!f_.explains_admission) {
      if (starved(f_) == false && known(setup_.queue_maxsize)) shorten_queue();
      after.replicas *= 1 - known_or(f_.dropped_share, 0);
      return offer("max_staleness", whole(std::min(std::max(2 * allowed, allowed + 2), kMostStaleness)), after, true,
                   "the samples that are now dropped are then trained");
    }
    const double wanted = std::min(std::max(allowed + 1, std::ceil((allowed + 1) * widening(5)) - 1), kMostStaleness);
    after.window_steps = std::fmin((wanted + 1) * now_.sync_steps, f_.steps_in_queue);
    offer("max_staleness", whole(wanted), after, !replicas_have_room(),
          "generation then runs further ahead, on older weights");
  }

  void raise_queue() {
    Stages after = now_;
    after.window_steps = (setup_.max_staleness + 1) * now_.sync_steps;
    offer("queue_maxsize", whole(after.window_steps * f_.samples), after, !replicas_have_room(),
          "it counts every sample from its admission, and this many fill the staleness budget");
  }

  void raise_cap() {
    Stages after = now_;
    if (f_.explains_admission) {
      after.cap = NAN;
      return offer(setup_.inflight_setting, "-1", after, !replicas_have_room(), "the in-flight cap then tunes itself");
    }
    const double factor = std::clamp(std::ceil(known_or(kHeadroom * f_.step / now_.trainer, 2)), 2.0, 8.0);
    after.cap /= factor;
    offer(setup_.inflight_setting, whole(f_.cap * factor), after, !replicas_have_room(),
          "nothing shows the replicas to be saturated, and a higher in-flight cap gives them more to do");
  }

  void score_side_by_side() {
    Stages after = now_;
    after.reward = NAN;
    suggest(
        "Write the rewards with async def, which scores many groups at once. Await the network, or send heavy work to "
        "a process pool.",
        after, !generation_is_measured());
  }

  void speed_up_environment() {
    Stages after = now_;
    after.latency -= f_.environment / 2;
    if (!f_.explains_admission) after.replicas *= 1 - f_.environment_share / 2;
    suggest("Speed up the environment. This is the forecast for one twice as fast.", after, true);
  }

  Stages with_replicas(double factor) const {
    Stages after = now_;
    after.replicas /= factor;
    after.cap /= factor;
    return after;
  }

  void add_replicas() {
    const double factor = std::clamp(known_or(f_.step / now_.trainer, 2), 1.0, 4.0);
    const double wanted = std::max(f_.replicas + 1, std::ceil(f_.replicas * factor));
    const double added = known_or(wanted / f_.replicas, 2);
    const std::string cap = !f_.self_tuning && known(f_.cap)
                                ? fmt::format(". Set {} = {:.0f} with them", setup_.inflight_setting, f_.cap * added)
                                : "";
    if (known(wanted) && wanted <= kMostReplicas && !setup_.shared_device && !setup_.replica_urls)
      return offer("replicas", whole(wanted), with_replicas(added), !saturated(f_), "they share the load" + cap);
    const std::string count = known(wanted) ? whole(wanted) : "twice as many";
    suggest(fmt::format("Run {} replicas on devices of their own, and list their URLs in replicas{}.", count, cap),
            with_replicas(added), !saturated(f_));
  }

  Advice another_replica() const {
    const bool helps = bottleneck_ == kGeneration;
    const double replicas = f_.replicas + (helps ? 1 : 0);
    Advice advice{"replicas", whole(replicas), 1, false, bottleneck_, "Would another replica help? "};
    if (!helps) {
      advice.text += bottleneck_ == kInflightCap ? "No: the same requests would be spread thinner. Raise the cap first."
                     : bottleneck_ == kTrainer || bottleneck_ == kBalanced
                         ? "No: the trainer already has the samples that it can use."
                         : "No: the time goes elsewhere, and the replicas would wait with the trainer.";
      return advice;
    }
    const auto [step, next] = with_replicas(replicas / f_.replicas).slowest();
    advice.gain = known(replicas) ? f_.step / step : NAN;
    advice.next = next;
    advice.at_most = !saturated(f_);
    advice.text += setup_.shared_device ? "Yes, but only on a device of its own" : "Yes";
    if (known(advice.gain))
      advice.text += fmt::format(": {} {:.2f} times the speed", advice.at_most ? "up to" : "about", advice.gain);
    advice.text += ".";
    return advice;
  }

  const Bottleneck bottleneck_;
  const Figures& f_;
  const Setup& setup_;
  const Stages now_;
  std::vector<Advice> advice_;
};

}  // namespace

std::vector<Advice> advise(Bottleneck bottleneck, const Figures& figures, const Setup& setup) {
  return Adviser(bottleneck, figures, setup).advise();
}

}  // namespace noria::metrics
