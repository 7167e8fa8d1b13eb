#include <nanobind/stl/string.h>
#include <nanobind/trampoline.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <atomic>

#include "noria/base/random_id.h"
#include "noria/store/bucket.h"
#include "noria/store/retries.h"
#include "noria/weights/hash.h"
#include "python_call.h"

namespace noria::bindings {
namespace {

Hash hash_of_stream(const ByteSource& source) {
  Hasher hasher;
  source([&](Bytes piece) { hasher.update(piece); });
  return hasher.finish();
}

// Makes a Bucket of the four methods of a noria.Bucket, with the checks and retries that every store needs.
class PythonBucket : public Bucket {
 public:
  // What a bucket shares with its stoppable views.
  struct Shared {
    std::string url;
    std::size_t parallelism = 1;
    Seconds patience{};
    std::atomic<Seconds> poll_interval{};
    std::atomic<bool> is_writable = false;
    store::Retries retries;
    // It owns the bucket, and stoppable() keeps that alive for each view.
    nb::handle self;
  };

  PythonBucket(std::shared_ptr<Shared> shared, std::stop_token stop)
      : shared_(std::move(shared)), stop_(std::move(stop)) {}

  Shared& shared() const { return *shared_; }
  std::string url() const override { return shared_->url; }
  Seconds poll_interval() const override { return shared_->poll_interval; }
  std::size_t parallelism() const override { return shared_->parallelism; }
  std::shared_ptr<Bucket> stopped_by(const std::stop_token& stop) override {
    return std::make_shared<PythonBucket>(shared_, stop);
  }

  bool put(const std::string& key, const ByteSource& content) override {
    int attempts = 0;
    const bool created = repeat(key, [&](store::Backoff&) {
      ++attempts;
      PythonCall call(shared_->self, {"upload", key}, stop_);
      content([&](Bytes piece) { call.send(piece); });
      return call.receive_fields().at(0) == "created";
    });
    // An earlier attempt may have lost only its acknowledgement.
    return created ||
           (attempts > 1 && hash_of_stream(content) == hash_of_stream([&](const ByteSink& sink) { get(key, sink); }));
  }

  void get(const std::string& key, const ByteSink& sink) override { get_range(key, 0, UINT64_MAX, sink); }

  // A download that has gone far enough is abandoned.
  void get_range(const std::string& key, std::uint64_t start, std::uint64_t size, const ByteSink& sink) override {
    repeat(key, [&](store::Backoff& backoff) {
      PythonCall call(shared_->self, {"download", key, std::to_string(start)}, stop_);
      while (const std::optional<std::string> piece = size > 0 ? call.receive() : std::nullopt) {
        const Bytes wanted = slice(noria::bytes_of(*piece), 0, size);
        sink(wanted);
        start += wanted.size();
        size -= wanted.size();
        backoff.after_progress();
      }
    });
  }

  std::vector<std::string> list(const std::string& folder) override {
    std::vector<std::string> keys = ask("listing", folder);
    // What is not a valid key is another tool's, such as the marker of a folder.
    std::erase_if(keys, [&](const std::string& key) { return !key.starts_with(folder + '/') || !is_valid_key(key); });
    std::ranges::sort(keys);
    return keys;
  }

  void remove(const std::string& key) override { ask("delete", key); }

  void check_writable() override {
    if (shared_->is_writable) return;
    const std::string probe = "probe-" + random_id();
    static_cast<void>(put(probe, source_of({})));
    try {
      remove(probe);
    } catch (const BadInput&) {
      spdlog::warn("nothing can be deleted from {}, so old versions will pile up", url());
    }
    shared_->is_writable = true;
  }

 private:
  template <class Attempt>
  std::invoke_result_t<Attempt, store::Backoff&> repeat(const std::string& key, const Attempt& attempt) {
    if (!is_valid_key(key)) throw BadInput("'{}' is not a valid key in a bucket", key);
    store::Backoff backoff(shared_->patience, 0);
    while (true) {
      try {
        return attempt(backoff);
      } catch (const RetryAfter& fault) {
        shared_->retries.wait(backoff, fmt::format("{}/{}: {}", url(), key, fault.what()), fault.asked, stop_);
      }
    }
  }

  std::vector<std::string> ask(const std::string& operation, const std::string& key) {
    return repeat(key,
                  [&](store::Backoff&) { return PythonCall(shared_->self, {operation, key}, stop_).receive_fields(); });
  }

  const std::shared_ptr<Shared> shared_;
  const std::stop_token stop_;
};

// The instance inside a Python object.
struct BucketTrampoline final : PythonBucket {
  NB_TRAMPOLINE(PythonBucket);

  BucketTrampoline(std::string url, double poll_interval_s, std::size_t parallelism, double patience_s)
      : PythonBucket(std::make_shared<Shared>(), {}) {
    shared().url = std::move(url);
    shared().parallelism = parallelism;
    shared().patience = Seconds(patience_s);
    shared().poll_interval = Seconds(poll_interval_s);
    shared().self = nb_trampoline.base();
  }
};

}  // namespace

void bind_python_bucket(nb::module_& module) {
  using namespace nb::literals;
  nb::class_<PythonBucket, Bucket, BucketTrampoline>(module, "PythonBucket", "Derive from noria.Bucket instead.")
      .def(nb::init<std::string, double, std::size_t, double>(), "url"_a, "poll_interval_s"_a, "parallelism"_a,
           "patience_s"_a)
      .def_prop_rw(
          "poll_interval_s", [](const PythonBucket& self) { return self.poll_interval().count(); },
          [](PythonBucket& self, double seconds) { self.shared().poll_interval = Seconds(seconds); });
}

}  // namespace noria::bindings
