#include "noria/rollout/rollout.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <condition_variable>
#include <list>
#include <mutex>

#include "noria/base/error.h"
#include "noria/net/api.h"
#include "noria/net/open_files.h"
#include "noria/rollout/evaluation.h"
#include "noria/rollout/pipeline.h"

namespace noria::rollout {
namespace {

// Retries, polls and deadlines are looked at this often. Everything else acts at once.
constexpr Seconds kTick{0.01};
constexpr Seconds kSlowestPoll{0.5};
constexpr Seconds kPollTimeout{30};
constexpr Seconds kLoadPoll{0.25};
constexpr Seconds kLoadPollAfterFailure{5};
constexpr Seconds kHeartbeat{0.1};

using Calls = std::map<SampleKey, net::Client::CallId>;

// Half of the free descriptors, less a few for the polls. The rest are for the bucket, the logs, rewards and
// environments, and a router under the same limit has two sockets for each request.
int sockets_for_requests() { return std::max(1, static_cast<int>(net::free_descriptors() / 2) - 8); }

// An error kept to be thrown on other threads, each getting an object of its own.
struct Failure {
  std::string message;
  bool bad_input = false;
  bool not_found = false;

  static Failure of(const std::exception& error) {
    return {error.what(), dynamic_cast<const BadInput*>(&error) != nullptr,
            dynamic_cast<const NotFound*>(&error) != nullptr};
  }
  [[noreturn]] void raise() const {
    if (bad_input) throw BadInput("{}", message);
    if (not_found) throw NotFound("{}", message);
    throw Error("{}", message);
  }
};

struct EvaluationJob {
  Evaluation evaluation;
  Calls calls{};
  std::optional<Failure> failure{};
  bool over = false;
};

}  // namespace

// The callers' threads change the policies under the mutex and then wake the loop, which alone touches the network.
class Rollout::Impl {
 public:
  explicit Impl(Options options) : options_(std::move(options)), url_(net::Url::parse(options_.url)) {
    if (options_.max_inflight_tasks > sockets_) {
      spdlog::warn("max_inflight_tasks is {}, but the limit on open files (ulimit -Hn) has room for {} requests",
                   options_.max_inflight_tasks, sockets_);
    }
    loop_.post([this] { tick(); });
  }
  ~Impl() { loop_.stop(); }

  // Applies a caller's change unless the rollout has ended.
  template <class Change>
  void change(const Change& apply) {
    const std::lock_guard lock(mutex_);
    if (!running()) return;
    apply(pipeline_);
    wake();
  }

  template <class Read>
  auto read(const Read& value) {
    const std::lock_guard lock(mutex_);
    return value(std::as_const(pipeline_));
  }

  // Waits until `take` gives something, the time is up or the rollout has ended.
  template <class Take>
  auto await(std::optional<Seconds> timeout, bool ends_with_run, const Take& take) {
    const Seconds deadline = monotonic_now() + timeout.value_or(Seconds::max());
    std::invoke_result_t<Take, Pipeline&, Seconds> taken;
    std::unique_lock lock(mutex_);
    while (running()) {
      const Seconds now = monotonic_now();
      taken = take(pipeline_, now);
      if (taken) wake();
      if (taken || !(now < deadline) || (ends_with_run && pipeline_.finished())) break;
      changed_.wait_for(lock, std::min(deadline - now, Seconds(60)));
    }
    return taken;
  }

  std::vector<Answer> generate(Evaluation evaluation, const std::function<void()>& heartbeat) {
    const auto job = std::make_shared<EvaluationJob>(EvaluationJob{std::move(evaluation)});
    std::unique_lock lock(mutex_);
    if (running()) jobs_.push_back(job);
    poll_soon();
    wake();
    try {
      while (!changed_.wait_for(lock, kHeartbeat, [&] { return ended_ || job->over; })) {
        lock.unlock();
        if (heartbeat) heartbeat();
        lock.lock();
      }
    } catch (...) {
      lock.lock();
      job->over = true;
      throw;
    }
    if (job->failure) job->failure->raise();
    if (!running()) throw Error("the rollout was stopped during an evaluation");
    return job->evaluation.take_answers();
  }

  void end(std::optional<Failure> failure) {
    const std::lock_guard lock(mutex_);
    end_locked(std::move(failure));
  }

  bool ended() {
    const std::lock_guard lock(mutex_);
    return ended_;
  }

  const Options& options() const { return options_; }

 private:
  // The methods from here on need the mutex, except those that say they take it.

  bool running() const {
    if (failure_) failure_->raise();
    return !ended_;
  }

  void end_locked(std::optional<Failure> failure) {
    if (std::exchange(ended_, true)) return;
    failure_ = std::move(failure);
    wake();
  }

  void wake() {
    changed_.notify_all();
    loop_.post([this] { react([](Seconds) {}); });
  }

  // Takes the mutex, on the loop's thread: applies an event, then sends and cancels whatever is due.
  template <class Event>
  void react(const Event& event) {
    const std::lock_guard lock(mutex_);
    const Seconds now = monotonic_now();
    try {
      if (!ended_) event(now);
      if (!ended_) advance_training(now);
    } catch (const std::exception& error) {
      end_locked(Failure::of(error));
    }
    for (const auto& job : jobs_) {
      guard(*job, [&] { advance_evaluation(job, now); });
      if (ended_ || job->over) cancel(job->calls);
    }
    jobs_.remove_if([&](const auto& job) { return ended_ || job->over; });
    if (ended_) cancel(calls_);
  }

  // Takes the mutex.
  void tick() {
    react([this](Seconds now) {
      pipeline_.check_stall(now);
      if (!polling_ && now >= next_poll_) poll();
      if (now >= next_load_poll_) poll_load();
      loop_.after(kTick, [this] { tick(); });
    });
  }

  net::Request authorized(net::Request request) const {
    net::authorize(request, options_.api_key);
    return request;
  }

  void poll() {
    polling_ = true;
    next_poll_ = Seconds::max();
    client_.send(url_, authorized({.path = "/v1/models"}), kPollTimeout, [this](const net::Reply& reply) {
      react([&](Seconds now) {
        polling_ = false;
        // Quick just after news is expected, then slower.
        next_poll_ = std::min(next_poll_, now + std::min((now - news_expected_) / 8, kSlowestPoll));
        try {
          if (!reply.ok()) throw Retryable("{}", net::describe_failure(reply));
          served_.update(net::parse_model_list(reply.response.body), now);
        } catch (const Error& error) {
          served_.unreachable(error.what());
        }
      });
    });
  }

  // Only Noria's router has this route. Without it the limit goes by throughput alone.
  void poll_load() {
    next_load_poll_ = Seconds::max();
    client_.send(url_, authorized({.path = "/proxy/upstreams"}), kPollTimeout, [this](const net::Reply& reply) {
      react([&](Seconds now) {
        std::vector<ReplicaLoad> replicas;
        try {
          if (!reply.ok()) throw Retryable("{}", net::describe_failure(reply));
          replicas = parse_upstreams(reply.response.body);
          next_load_poll_ = now + kLoadPoll;
        } catch (const Error& error) {
          spdlog::debug("the replicas' load is not known: {}", error.what());
          next_load_poll_ = now + kLoadPollAfterFailure;
        }
        pipeline_.observe(replicas, now);
      });
    });
  }

  void poll_soon() { next_poll_ = news_expected_ = monotonic_now(); }

  void advance_training(Seconds now) {
    for (const auto& [keys, reason] : pipeline_.take_cancellations()) {
      spdlog::debug("cancelling {} open requests: {}", keys.size(), reason);
      for (const SampleKey key : keys) {
        if (const auto call = calls_.extract(key)) client_.cancel(call.mapped());
      }
    }
    const Version trainer = pipeline_.version();
    if (std::exchange(announced_, trainer) != trainer) poll_soon();
    const std::optional<Target> target = served_.newest(trainer, now);
    if (target && target->version == trainer && jobs_.empty()) news_expected_ = Seconds::min();
    if (pipeline_.finished()) return;
    watchdog_.await_version(std::max(options_.start_version, trainer - options_.max_staleness), target, served_, now);
    if (!target) return;
    // Without an evaluation the pipeline's own limit is enough, and it must see that the limit holds requests back.
    while (jobs_.empty() || has_free_socket()) {
      const std::optional<Task> task = pipeline_.next_task(target->version, now);
      if (!task) break;
      send(*task, *target, calls_,
           [this, task = *task, version = target->version](const net::Reply& reply, Seconds at) {
             Outcome outcome = read_completion(reply, task, version, pipeline_.version());
             watch(task.key, outcome, at);
             pipeline_.finish(task.key, std::move(outcome), at);
           });
    }
    if (pipeline_.has_turns()) changed_.notify_all();
  }

  void advance_evaluation(const std::shared_ptr<EvaluationJob>& job, Seconds now) {
    const std::optional<Target> target = job->evaluation.done() ? std::nullopt : job->evaluation.target(served_, now);
    if (job->evaluation.done()) return finish(*job, std::nullopt);
    if (!target) return;
    while (has_free_socket()) {
      const std::optional<Task> task = job->evaluation.next_task(pipeline_.limit().for_fleet(), now);
      if (!task) break;
      send(*task, *target, job->calls,
           [this, job, task = *task, version = target->version](const net::Reply& reply, Seconds at) {
             guard(*job, [&] {
               Outcome outcome = read_completion(reply, task, version, version);
               watch(task.key, outcome, at);
               job->evaluation.finish(task.key, std::move(outcome), at);
             });
           });
    }
  }

  std::size_t open_calls() const {
    std::size_t count = calls_.size();
    for (const auto& job : jobs_) count += job->calls.size();
    return count;
  }
  bool has_free_socket() const { return std::cmp_less(open_calls(), sockets_); }

  void watch(SampleKey key, const Outcome& outcome, Seconds now) {
    // A server that is busy with this run's other requests is not failing.
    if (outcome.kind != Outcome::Kind::kBusy || open_calls() == 0) watchdog_.record(key, outcome, now);
  }

  // An evaluation's failure is its caller's alone.
  template <class Step>
  void guard(EvaluationJob& job, const Step& step) {
    try {
      if (!ended_ && !job.over) step();
    } catch (const std::exception& error) {
      finish(job, Failure::of(error));
    }
  }

  void finish(EvaluationJob& job, std::optional<Failure> failure) {
    job.failure = std::move(failure);
    job.over = true;
    changed_.notify_all();
  }

  void send(const Task& task, const Target& target, Calls& calls,
            std::function<void(const net::Reply&, Seconds)> on_reply) {
    calls[task.key] =
        client_.send(url_, authorized(completion_request(task, target, options_)), options_.request_timeout,
                     [this, &calls, key = task.key, on_reply = std::move(on_reply)](const net::Reply& reply) {
                       react([&](Seconds now) {
                         calls.erase(key);
                         // The version may be gone, or the whole server.
                         if (!reply.ok()) poll_soon();
                         on_reply(reply, now);
                         changed_.notify_all();
                       });
                     });
  }

  void cancel(Calls& calls) {
    for (const auto& [key, call] : std::exchange(calls, {})) client_.cancel(call);
  }

  const Options options_;
  const net::Url url_;
  const int sockets_ = sockets_for_requests();

  std::mutex mutex_;
  std::condition_variable changed_;
  bool ended_ = false;
  std::optional<Failure> failure_;
  Pipeline pipeline_{options_, sockets_};
  Watchdog watchdog_{options_};
  Calls calls_;
  std::list<std::shared_ptr<EvaluationJob>> jobs_;

  ServedVersions served_{options_.version_grace};
  Version announced_ = options_.start_version;
  bool polling_ = false;
  Seconds next_poll_ = monotonic_now();
  Seconds news_expected_ = next_poll_;
  Seconds next_load_poll_ = next_poll_;

  net::EventLoop loop_;
  net::Client client_{loop_};
};

Rollout::Rollout(Options options) {
  options.validate();
  impl_ = std::make_unique<Impl>(std::move(options));
}

Rollout::~Rollout() = default;

std::size_t Rollout::prompts_wanted() const {
  return stopped() ? 0 : impl_->read([](const Pipeline& pipeline) { return pipeline.prompts_wanted(); });
}

void Rollout::add_prompt(Prompt prompt) {
  impl_->change([&](Pipeline& pipeline) { pipeline.add_prompt(std::move(prompt)); });
}

std::vector<Turn> Rollout::take_turns(Seconds timeout) {
  const auto take = [](Pipeline& pipeline, Seconds) {
    return pipeline.has_turns() ? std::optional(pipeline.take_turns()) : std::nullopt;
  };
  return impl_->await(timeout, false, take).value_or(std::vector<Turn>());
}

void Rollout::continue_episode(GroupId group, int index, int call, Ask ask) {
  impl_->change([&](Pipeline& pipeline) { pipeline.continue_episode({group, index, call}, std::move(ask)); });
}

void Rollout::end_episode(GroupId group, int index, const std::optional<std::string>& failure) {
  impl_->change([&](Pipeline& pipeline) { pipeline.end_episode({group, index}, failure, monotonic_now()); });
}

std::optional<UnscoredGroup> Rollout::take_unscored(Seconds timeout) {
  return impl_->await(timeout, false, [](Pipeline& pipeline, Seconds now) { return pipeline.take_unscored(now); });
}

void Rollout::score(GroupId group, Scores scores) {
  impl_->change([&](Pipeline& pipeline) { pipeline.score(group, std::move(scores), monotonic_now()); });
}

void Rollout::fail_scoring(GroupId group) {
  impl_->change([&](Pipeline& pipeline) { pipeline.fail_scoring(group, monotonic_now()); });
}

std::optional<Batch> Rollout::next_batch(std::optional<Seconds> timeout) {
  return impl_->await(timeout, true, [](Pipeline& pipeline, Seconds now) { return pipeline.take_batch(now); });
}

void Rollout::set_version(Version version) {
  impl_->change([&](Pipeline& pipeline) { pipeline.set_version(version); });
}

std::vector<Answer> Rollout::generate(std::vector<Ask> asks, Version version, double temperature,
                                      const std::function<void()>& heartbeat, std::size_t turn) {
  return impl_->generate(Evaluation(impl_->options(), std::move(asks), version, temperature, turn), heartbeat);
}

Ledger Rollout::ledger() const {
  const bool ended = stopped();
  const Ledger ledger = impl_->read([](const Pipeline& pipeline) { return pipeline.ledger(); });
  return ended ? ledger.settled() : ledger;
}

void Rollout::fail(const std::string& reason) { impl_->end(Failure{reason}); }

void Rollout::stop() { impl_->end(std::nullopt); }

bool Rollout::stopped() const { return impl_->ended(); }

}  // namespace noria::rollout
