#include "noria/serve/engine.h"

#include <c10/core/InferenceMode.h>
#include <spdlog/spdlog.h>

#include <future>

#include "noria/base/error.h"
#include "noria/base/time.h"

namespace noria::serve {

Engine::Engine(ModelRunner& runner, const Options& options)
    : limits_(runner.capacity()),
      max_open_(options.max_open_completions),
      runner_(runner),
      scheduler_(limits_),
      thread_([this](const std::stop_token& stop) { run(stop); }) {}

Engine::~Engine() = default;

void Engine::post(std::function<void()> command) {
  const std::lock_guard lock(mutex_);
  commands_.push_back(std::move(command));
  wake_.notify_one();
}

Engine::Ticket Engine::submit(std::vector<Job> jobs) {
  Ticket ticket;
  {
    const std::lock_guard lock(mutex_);
    if (open_ + std::ssize(jobs) > max_open_)
      throw Retryable("the replica has its limit of {} open completions", max_open_);
    open_ += std::ssize(jobs);
    ticket = {next_id_, next_id_ + jobs.size()};
    next_id_ = ticket.end;
  }
  post([this, id = ticket.first, jobs = std::move(jobs)]() mutable {
    for (Job& job : jobs) {
      scheduler_.add(id, std::move(job.prompt), {job.adapter ? job.adapter->serial : 0, job.cache_salt},
                     !job.adapter || job.adapter->weights->shares_prefixes, job.scored_from);
      jobs_.emplace(id++, Open{std::move(job)});
    }
  });
  return ticket;
}

void Engine::abort(Ticket ticket) {
  post([this, ticket] {
    for (auto open = jobs_.lower_bound(ticket.first); open != jobs_.end() && open->first < ticket.end;) {
      finish((open++)->first, {.finish = Finish::kAbort});
    }
  });
}

void Engine::pause(PauseMode mode, bool clear_cache, std::function<void()> on_paused) {
  post([this, mode, clear_cache, on_paused = std::move(on_paused)] {
    while (mode == PauseMode::kAbort && !jobs_.empty()) finish(jobs_.begin()->first, {.finish = Finish::kAbort});
    state_ = mode == PauseMode::kWait && state_ != State::kPaused ? State::kDraining : State::kPaused;
    on_drained_.emplace_back([this, clear_cache, on_paused] {
      if (clear_cache) scheduler_.reset_cache(true);
      publish_stats();
      on_paused();
    });
  });
}

void Engine::resume(std::function<void()> on_resumed) {
  post([this, on_resumed = std::move(on_resumed)] {
    state_ = State::kRunning;
    publish_stats();
    on_resumed();
  });
}

void Engine::reset_cache(bool recompute_running, std::function<void()> on_reset) {
  post([this, recompute_running, on_reset = std::move(on_reset)] {
    scheduler_.reset_cache(recompute_running);
    on_reset();
  });
}

void Engine::forget(std::uint64_t adapter_serial) {
  post([this, adapter_serial] { scheduler_.forget(adapter_serial); });
}

void Engine::change_weights(Version version, const std::function<void()>& change) {
  const auto task = std::make_shared<std::packaged_task<void()>>([&] {
    const Stopwatch pause;
    change();
    scheduler_.reset_cache(false);
    base_version_ = version;
    weight_pause_seconds_ += pause.seconds();
    publish_stats();
  });
  std::future<void> done = task->get_future();
  post([task] { (*task)(); });
  done.get();
}

Engine::Stats Engine::stats() const {
  const std::lock_guard lock(mutex_);
  return stats_;
}

void Engine::publish_stats() {
  const Stats stats{scheduler_.stats(), generated_tokens_, weight_pause_seconds_, state_ != State::kRunning};
  const std::lock_guard lock(mutex_);
  stats_ = stats;
}

void Engine::run(const std::stop_token& stop) {
  const c10::InferenceMode no_autograd;
  for (bool busy = false; !stop.stop_requested();) {
    std::vector<std::function<void()>> commands;
    {
      std::unique_lock lock(mutex_);
      wake_.wait(lock, stop, [&] { return busy || !commands_.empty(); });
      commands.swap(commands_);
    }
    for (const auto& command : commands) command();

    Plan plan = state_ == State::kPaused ? Plan{} : scheduler_.plan(state_ == State::kRunning);
    busy = !plan.entries.empty();
    if (!busy) report_all();
    if (state_ == State::kDraining && !busy) state_ = State::kPaused;
    publish_stats();
    try {
      if (busy) step(plan);
    } catch (const std::exception& error) {
      spdlog::error("a decode step failed: {}", error.what());
      for (const Plan::Entry& entry : plan.entries) {
        for (const SequenceId id : entry.twins) fail(id, error.what());
        fail(entry.id, error.what());
      }
    }
    if (state_ != State::kDraining) {
      for (const auto& callback : std::exchange(on_drained_, {})) callback();
    }
  }
}

void Engine::step(Plan& plan) {
  std::vector<const LoadedAdapter*> adapters;
  for (const Plan::Entry& entry : plan.entries) {
    const Job& job = jobs_.at(entry.id).job;
    adapters.push_back(job.adapter ? job.adapter->weights.get() : nullptr);
  }
  runner_.run(plan, adapters);
  // A device is busy now. Between two steps it would idle for the callbacks.
  report_all();
  scheduler_.complete(plan);
  const auto [requests, rows] = draws_of(plan);
  if (requests.empty()) return;

  std::vector<std::optional<Sampled>> results = runner_.sample(requests, rows);
  std::size_t first = 0;
  for (const Plan::Entry& entry : plan.entries) {
    take(entry.id, entry.scores, std::span(results).subspan(first, entry.outputs()));
    first += entry.outputs();
    // They come last, since OpenAI's client needs a stream to begin with its first choice.
    for (const SequenceId twin : entry.twins) take(twin, 0, std::span(results).subspan(first++, 1));
  }
  if (!runner_.is_asynchronous()) report_all();
}

Engine::Draws Engine::draws_of(const Plan& plan) const {
  Draws draws;
  const auto next_token = [&](SequenceId id, std::int64_t row) {
    const Open& open = jobs_.at(id);
    const Job& job = open.job;
    const auto banned = std::span(job.stop_tokens).first(open.generated < job.min_tokens ? job.stop_tokens.size() : 0);
    draws.requests.push_back({job.sampling, scheduler_.tokens(id), banned});
    draws.rows.push_back(row);
  };
  for (std::int64_t row = 0; const Plan::Entry& entry : plan.entries) {
    for (std::int64_t i = 0; i < entry.scores; ++i) {
      const Token given = scheduler_.tokens(entry.id)[entry.first_scored + i];
      draws.requests.push_back({jobs_.at(entry.id).job.sampling, {}, {}, given});
      draws.rows.push_back(row++);
    }
    if (entry.samples) next_token(entry.id, row++);
    for (const SequenceId twin : entry.twins) next_token(twin, row - 1);
  }
  return draws;
}

void Engine::take(SequenceId id, std::int64_t scores, std::span<std::optional<Sampled>> results) {
  for (std::int64_t row = 0; std::optional<Sampled>& result : results) {
    if (!result) return fail(id, "the model's logits are not finite");
    if (row++ == scores) return advance(id, std::move(*result));
    jobs_.at(id).scored.push_back(std::move(*result));
  }
}

void Engine::fail(SequenceId id, std::string error) {
  if (jobs_.contains(id)) finish(id, {.finish = Finish::kError, .error = std::move(error)});
}

void Engine::advance(SequenceId id, Sampled sampled) {
  advanced_.push_back(id);
  auto& [job, generated, unreported, scored] = jobs_.at(id);
  const Token token = sampled.token;
  Progress progress{std::move(sampled), job.adapter ? job.adapter->version : base_version_.load()};
  ++generated_tokens_;
  if (++generated == job.max_tokens) progress.finish = Finish::kLength;
  if (std::ranges::find(job.stop_tokens, token) != job.stop_tokens.end()) progress.finish = Finish::kStop;
  if (progress.finish != Finish::kNotYet) return finish(id, std::move(progress));
  scheduler_.append(id, token);
  unreported = std::move(progress);
}

void Engine::report(SequenceId id) {
  const auto open = jobs_.find(id);
  if (open == jobs_.end() || !open->second.unreported) return;
  open->second.job.on_progress(id, *std::exchange(open->second.unreported, std::nullopt));
}

void Engine::report_all() {
  for (const SequenceId id : std::exchange(advanced_, {})) report(id);
}

void Engine::finish(SequenceId id, Progress progress) {
  report(id);
  progress.cached_tokens = scheduler_.cached_tokens(id);
  progress.scored = std::move(jobs_.at(id).scored);
  if (const auto from = jobs_.at(id).job.routes_from; from && progress.finish != Finish::kError) {
    const std::vector<std::int64_t>& slots = scheduler_.computed_slots(id);
    if (*from < std::ssize(slots)) progress.routes = runner_.routes(std::span(slots).subspan(*from));
  }
  scheduler_.remove(id);
  --open_;
  jobs_.extract(id).mapped().job.on_progress(id, std::move(progress));
}

}  // namespace noria::serve
