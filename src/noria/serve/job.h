#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "noria/serve/sampler.h"
#include "noria/serve/scheduler.h"

namespace noria::serve {

struct LoadedAdapter;

// A loaded adapter. A job that holds it keeps it alive, whatever has since happened to its name.
struct ServedAdapter {
  std::shared_ptr<const LoadedAdapter> weights;
  // Keys the KV cache: new for every load, and never 0, which is the base model.
  std::uint64_t serial = 0;
  // Absent unless it came from the bucket.
  std::optional<Version> version;
};

enum class Finish { kNotYet, kStop, kLength, kAbort, kError };

// A job's next token, its end, or both.
struct Progress {
  std::optional<Sampled> sampled{};
  std::optional<Version> version{};
  Finish finish = Finish::kNotYet;
  std::string error{};
  std::int64_t cached_tokens = 0;
  // At the end: those of the computed tokens from Job::routes_from on.
  std::vector<std::int16_t> routes{};
  // At the end: the prompt's tokens from Job::scored_from on, as far as they have been scored.
  std::vector<Sampled> scored{};
};

// One completion to generate.
struct Job {
  Tokens prompt;
  Sampling sampling;
  std::int64_t max_tokens = 16;
  std::int64_t min_tokens = 0;
  Tokens stop_tokens;
  std::string cache_salt;
  // Asks for the routes of the tokens from this place in the prompt on.
  std::optional<std::int64_t> routes_from;
  // Asks for the logprobs of the prompt's tokens from this place on, which is at least 1.
  std::optional<std::int64_t> scored_from;
  // Absent for the base model.
  std::optional<ServedAdapter> adapter;
  // Runs on the engine's thread, so it must be quick.
  std::function<void(SequenceId, Progress)> on_progress;
};

}  // namespace noria::serve
