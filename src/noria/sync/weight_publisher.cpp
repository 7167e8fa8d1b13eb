#include "noria/sync/weight_publisher.h"

#include <spdlog/spdlog.h>

#include <mutex>
#include <utility>

#include "noria/base/mapping.h"
#include "noria/sync/chain.h"
#include "noria/sync/run_writer.h"
#include "noria/sync/worker.h"
#include "noria/weights/change_log.h"

namespace noria {
namespace {

// If the base folder holds these very weights, the names of its other tensors.
std::optional<std::vector<std::string>> match_base(const WeightPublisherOptions& options, const Weights& weights,
                                                   const Hash& hash) {
  if (options.base_folder.empty()) return std::nullopt;
  const Checkpoint base = Checkpoint::open(options.base_folder);
  std::vector<TensorView> shared;
  std::vector<std::string> omitted;
  for (const TensorView& tensor : base.tensors()) {
    find_tensor(weights.tensors(), tensor.name) ? shared.push_back(tensor) : omitted.push_back(tensor.name);
  }
  if (Weights(shared).hash() != hash) return std::nullopt;
  return omitted;
}

// Says when a newcomer has enough deltas to replay that an anchor is due.
class AnchorSchedule {
 public:
  AnchorSchedule(Version interval, std::uint64_t weights_bytes) : interval_(interval), weights_bytes_(weights_bytes) {
    if (interval < 0) throw BadInput("the anchor interval is {}, and must be 0 or more", interval);
  }

  void add_delta(const Delta& delta) { cost_ += replay_cost(delta.bytes().size(), weights_bytes_); }
  void drop_delta(const Delta& delta) { cost_ -= replay_cost(delta.bytes().size(), weights_bytes_); }
  void request() { requested_ = true; }
  bool is_due(Version version) const {
    return requested_ || (interval_ > 0 ? version / interval_ > last_ / interval_ : cost_ > weights_bytes_);
  }
  void add_anchor(Version version) {
    last_ = version;
    cost_ = 0;
    requested_ = false;
  }

 private:
  Version interval_;
  std::uint64_t weights_bytes_;
  Version last_ = 0;
  std::uint64_t cost_ = 0;
  bool requested_ = false;
};

}  // namespace

// Three threads, so that neither the trainer waits for the bucket nor a delta for an anchor: the encoder reads the
// weights while the trainer leaves them alone, and hands scratch files to an uploader of versions and one of anchors.
struct WeightPublisher::State {
  struct Request {
    // Without one, it asks for an anchor of the last version.
    std::optional<Version> version;
    bool anchor;
  };
  struct Upload {
    VersionId id;
    std::optional<VersionId> parent;
    std::optional<Delta> delta;
    std::optional<Mapping<Bytes>> anchor;
    // Kept while the upload waits, so that the next version can take its place.
    std::optional<ChangeLog> changes;
  };

  State(const std::shared_ptr<Bucket>& bucket, const std::vector<MutableTensorView>& weights,
        const WeightPublisherOptions& options)
      : live(weights),
        log(live),
        model_files(std::make_shared<const Files>(options.base_folder.empty() ? Files()
                                                                              : read_model_files(options.base_folder))),
        schedule(options.anchor_interval, live.bytes()),
        first_hash(live.hash()),
        base_extras(match_base(options, live, first_hash)),
        writer(bucket, options, [this] { request_rescue(); }),
        inherited(writer.published() < 0 ? std::nullopt : std::optional(writer.published())),
        anchor_uploader(
            "uploading an anchor to " + bucket->url(), options.timeout,
            [this](const Upload& job) { upload_anchor(job); }, options.scheduler),
        uploader(
            "uploading to " + bucket->url(), options.timeout, [this](Upload job) { upload(std::move(job)); },
            options.scheduler),
        encoder(
            "encoding the weights", options.timeout,
            [this](Request request) { request.version ? encode(*request.version, request.anchor) : rescue(); },
            options.scheduler) {
    for (const MutableTensorView& tensor : weights) sorted_index.push_back(live.index_of(tensor.name));
    if (inherited) {
      const std::optional<VersionId>& id = writer.inherited();
      if (id && !id->weights_hash) throw BadInput("the run in {} has adapters, not full weights", bucket->url());
      handed_over = *inherited;
      if (id && id->weights_hash == first_hash) head = id;
      // Otherwise a run that is restarted often enough would never get one.
      schedule.request();
    } else if (base_extras) {
      head = {0, writer.name_for(0), first_hash};
      Manifest manifest = manifest_of(ManifestKind::kBase, {*head, {}, {}, {}, {}});
      manifest.omitted_tensors = *base_extras;
      writer.write(std::move(manifest), {});
    } else {
      if (!options.base_folder.empty()) spdlog::info("version 0 is uploaded whole, since it differs from the base");
      encoder.push({0, true});
      return;
    }
    last = {.version = handed_over, .name = head ? head->name : "", .weights_hash = first_hash};
  }

  static Manifest manifest_of(ManifestKind kind, const Upload& job) {
    Manifest manifest;
    manifest.kind = kind;
    manifest.id = job.id;
    manifest.parent = job.parent;
    return manifest;
  }

  void encode(Version version, bool anchor) {
    const Seconds start = monotonic_now();
    Upload job{{version, writer.name_for(version), {}}, head, {}, {}, std::exchange(log, ChangeLog(live))};
    if (head) {
      encode_delta(job);
    } else {
      job.id.weights_hash = live.hash();
    }
    last = {.version = job.id.version, .name = job.id.name, .weights_hash = *job.id.weights_hash};
    if (job.delta) {
      last.changed = job.delta->header().changed;
      last.density = job.delta->header().density();
      last.bytes = job.delta->bytes().size();
    }
    last.encode_time = monotonic_now() - start;

    if (anchor) schedule.request();
    // With one anchor under way at most, and every other waiting version merged, two versions wait at most.
    if (!head || (schedule.is_due(version) && anchor_under_way.expired())) add_anchor(job);
    head = job.id;
    newest = {job.id, job.parent, {}, {}, {}};
    uploader.push(std::move(job));
  }

  void add_anchor(Upload& job) {
    job.anchor = spool([&](const ByteSink& sink) { write_safetensors(live.tensors(), {{"format", "pt"}}, sink); });
    job.changes.reset();
    anchor_under_way = job.anchor->owner;
    schedule.add_anchor(job.id.version);
  }

  // Replicas that are stuck can leave the trainer without samples, so the anchor does not wait for the next version
  // unless the weights are being written.
  void request_rescue() {
    const std::lock_guard lock(turn);
    if (trainers_turn) {
      rescue_wanted = true;
    } else {
      encoder.push({std::nullopt, true});
    }
  }

  void rescue() {
    schedule.request();
    if (!newest || !anchor_under_way.expired()) return;
    Upload job{newest->id, newest->parent, {}, {}, {}};
    add_anchor(job);
    uploader.push(std::move(job));
  }

  void encode_delta(Upload& job) {
    if (std::optional<Upload> waiting = uploader.take_back([](const Upload& other) { return !other.anchor; })) {
      job.changes->prepend(std::move(*waiting->changes));
      job.parent = waiting->parent;
      schedule.drop_delta(*waiting->delta);
    }
    const DeltaHeader& header = job.delta.emplace(job.changes->encode()).header();
    if (header.base_hash != job.parent->weights_hash) {
      throw Error("the weights have changed since version {} other than through the publisher", job.parent->version);
    }
    job.id.weights_hash = header.result_hash;
    schedule.add_delta(*job.delta);
  }

  void upload(Upload job) {
    job.changes.reset();
    if (!job.parent) return upload_anchor(job);
    if (job.delta) {
      const auto delta = std::make_shared<const Delta>(*std::exchange(job.delta, std::nullopt));
      writer.write(manifest_of(ManifestKind::kDelta, job), {{kDeltaFile, {delta->bytes(), delta}}});
    }
    if (job.anchor) anchor_uploader.push(std::move(job));
  }

  void upload_anchor(const Upload& job) {
    Contents contents = contents_of(model_files);
    contents[std::string(kWeightsFile)] = *job.anchor;
    writer.write(manifest_of(ManifestKind::kAnchor, job), std::move(contents));
  }

  void wait_for_encoder() {
    encoder.wait_idle();
    uploader.check_healthy();
    anchor_uploader.check_healthy();
  }

  std::size_t writable_tensor(std::size_t tensor) const {
    if (!writable) throw Error("the weights are read-only until begin_writes() is called");
    return sorted_index.at(tensor);
  }

  const LiveWeights live;
  std::vector<std::size_t> sorted_index;
  ChangeLog log;
  const std::shared_ptr<const Files> model_files;
  Version handed_over = 0;
  bool writable = false;

  // The encoder's.
  std::optional<VersionId> head;
  AnchorSchedule schedule;
  EncodedVersion last;
  // The last version that it has encoded, without its data.
  std::optional<Upload> newest;
  // Until it has been read back.
  std::weak_ptr<const void> anchor_under_way;

  // Whether the trainer may be writing, or else the janitor may have the encoder read the weights.
  std::mutex turn;
  bool trainers_turn = false;
  bool rescue_wanted = false;

  // These come before the writer, so that a base that cannot be read leaves the bucket unclaimed.
  const Hash first_hash;
  const std::optional<std::vector<std::string>> base_extras;
  RunWriter writer;
  const std::optional<Version> inherited;
  // Each feeds the one above it, and so must stop first.
  Worker<Upload> anchor_uploader;
  Worker<Upload> uploader;
  Worker<Request> encoder;
  RunWriter::Closer closer{writer};
};

WeightPublisher::WeightPublisher(const std::shared_ptr<Bucket>& bucket, const std::vector<MutableTensorView>& weights,
                                 const WeightPublisherOptions& options)
    : state_(std::make_unique<State>(bucket, weights, options)) {}

WeightPublisher::~WeightPublisher() = default;

void WeightPublisher::begin_writes() {
  {
    const std::lock_guard lock(state_->turn);
    state_->trainers_turn = true;
  }
  state_->wait_for_encoder();
  state_->writable = true;
}

void WeightPublisher::write(std::size_t tensor, std::size_t first, Bytes values) {
  state_->log.write(state_->writable_tensor(tensor), first, values);
}

void WeightPublisher::write_at(std::size_t tensor, std::span<const std::int64_t> positions, Bytes values) {
  state_->log.write_at(state_->writable_tensor(tensor), positions, values);
}

std::string WeightPublisher::publish(Version version, bool anchor) {
  check_next_version(version, state_->handed_over);
  state_->wait_for_encoder();
  state_->writable = false;
  const std::lock_guard lock(state_->turn);
  state_->encoder.push({version, std::exchange(state_->rescue_wanted, false) || anchor});
  state_->trainers_turn = false;
  state_->handed_over = version;
  return state_->writer.name_for(version);
}

EncodedVersion WeightPublisher::encoded() {
  state_->wait_for_encoder();
  return state_->last;
}

void WeightPublisher::flush() {
  // The second round is for an anchor that the janitor has asked for in the first.
  for (int round = 0; round < 2; ++round) {
    state_->encoder.wait_idle();
    state_->uploader.wait_idle();
    state_->anchor_uploader.wait_idle();
    state_->writer.wait_until_tidy();
  }
}

Version WeightPublisher::published() const { return state_->writer.published(); }

std::optional<Version> WeightPublisher::inherited() const { return state_->inherited; }

}  // namespace noria
