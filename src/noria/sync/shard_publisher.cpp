#include "noria/sync/shard_publisher.h"

#include <spdlog/spdlog.h>

#include <utility>

#include "noria/sync/holding.h"
#include "noria/sync/objects.h"
#include "noria/sync/part_collector.h"
#include "noria/sync/record.h"
#include "noria/sync/worker.h"
#include "noria/weights/change_log.h"
#include "noria/weights/digest.h"

namespace noria {
namespace {

// Replaying that many deltas costs as much as fetching an anchor, however small they are (replay_cost).
constexpr Version kShardedAnchorInterval = 64;
constexpr std::size_t kMostVersionsUnderWay = 8;
constexpr std::size_t kMostAnchorsUnderWay = 2;
constexpr int kMostRewrites = 8;

}  // namespace

// As in WeightPublisher, an encoder hands scratch files to an uploader of versions and one of anchors.
struct ShardPublisher::State {
  struct Request {
    Version version;
    bool anchor;
    std::optional<std::int64_t> step{};
  };
  struct Upload {
    Manifest receipt;
    Mapping<Bytes> part;
  };

  State(const std::shared_ptr<Bucket>& source, ShardLayout shards, std::uint32_t rank,
        const std::vector<MutableTensorView>& weights, Boxes held, WeightPublisherOptions given)
      : options(std::move(given)),
        layout(std::move(shards)),
        layout_text(layout.serialize()),
        layout_hash(hash_bytes(bytes_of(layout_text))),
        rank(rank),
        live(weights),
        boxes(std::move(held)),
        cells(layout.cells_of(rank)),
        log(live),
        bucket(stoppable(source, stop.get_token())),
        anchor_uploader(
            "uploading an anchor to " + bucket->url(), options.timeout, [this](const Upload& job) { upload(job); },
            options.scheduler),
        uploader(
            "uploading to " + bucket->url(), options.timeout, [this](const Upload& job) { upload(job); },
            options.scheduler),
        encoder(
            "encoding the weights", options.timeout, [this](const Request& request) { encode(request); },
            options.scheduler) {
    if (options.anchor_interval < 0) {
      throw BadInput("the anchor interval is {}, and must be 0 or more", options.anchor_interval);
    }
    if (layout_text.size() > kMostRecordBytes) throw BadInput("the layout takes over {} bytes", kMostRecordBytes);
    const Holding holding{live, &boxes};
    holding.check_fits(layout);
    for (const ShardLayout::Cell& cell : cells) tiles.push_back(holding.tiles_of(cell));
    for (const MutableTensorView& tensor : weights) {
      log_index.push_back(owns(tensor) ? std::optional(live.index_of(tensor.name)) : std::nullopt);
    }
    for (const Tiles& cell : tiles) hashes.push_back(cell.hash());
    digest = own_digest();
    base_extras = compare_with_base();
    if (rank > 0) {
      bucket->check_writable();
      return;
    }
    if (layout.cells().size() > kMostSections) {
      throw BadInput("these ranks and this serving split make over {} sections a version", kMostSections);
    }
    if (!options.base_folder.empty()) model_files = std::make_shared<Files>(read_model_files(options.base_folder));
    writer.emplace(source, options);
    closer.emplace(*writer);
    const std::optional<VersionId>& id = writer->inherited();
    if (id && !id->weights_hash) throw BadInput("the run in {} has adapters, not full weights", bucket->url());
    put_layout();
  }
  ~State() { stop.request_stop(); }

  bool owns(const TensorSpec& tensor) const { return layout.at(tensor.name).placement->holders.contains(rank); }

  Hash own_digest() const {
    Digest sum;
    for (const TensorView& tensor : live.tensors()) {
      if (owns(tensor)) sum += Digest::of(tensor, boxes.at(tensor.name).offset, layout.at(tensor.name).shape);
    }
    return sum.hash();
  }

  // If the base folder holds this rank's very weights, the names of its tensors that the run does not have.
  std::optional<std::vector<std::string>> compare_with_base() const {
    if (options.base_folder.empty()) return std::nullopt;
    const Checkpoint base = Checkpoint::open(options.base_folder);
    std::vector<TensorView> shared;
    for (const TensorSpec& published : layout.tensors()) {
      const TensorView* tensor = base.find(published.name);
      if (tensor == nullptr || static_cast<const TensorSpec&>(*tensor) != published) return std::nullopt;
      shared.push_back(*tensor);
    }
    const Weights weights(shared);
    for (std::size_t i = 0; i < cells.size(); ++i) {
      if (Holding{weights}.tiles_of(cells[i]).hash() != hashes[i]) return std::nullopt;
    }
    std::vector<std::string> omitted;
    for (const TensorView& tensor : base.tensors()) {
      if (find_tensor(shared, tensor.name) == nullptr) omitted.push_back(tensor.name);
    }
    return omitted;
  }

  void start(const std::vector<record::json>& greetings) {
    const record::json& leader = greetings.at(0);
    Digest whole;
    bool is_base = true;
    for (const record::json& greeting : greetings) {
      if (greeting.at("layout") != layout_hash.hex()) throw BadInput("the ranks were given different layouts");
      whole += Digest(record::read_hash(greeting.at("digest")));
      is_base = is_base && greeting.at("is_base").get<bool>();
    }
    tag = leader.at("tag").get<std::string>();
    run_id = leader.at("run_id").get<std::string>();
    anchor_interval = leader.at("anchor_interval").get<Version>();
    if (const Version newest = leader.at("published").get<Version>(); newest >= 0) inherited = handed_over = newest;
    if (leader.contains("head") && leader.at("head").at("hash") == whole.hash().hex()) {
      head = {leader.at("head").at("version").get<Version>(), leader.at("head").at("name").get<std::string>(), digest};
    }
    if (writer) collector.emplace(bucket, *writer, layout.ranks(), writer->inherited(), model_files, options);
    // Otherwise a run that is restarted often enough would never get one.
    anchor_requested = inherited.has_value();
    if (inherited) return;
    if (is_base) {
      Manifest receipt = receipt_for(ManifestKind::kBase, {0, false}, std::vector<std::uint64_t>(cells.size()));
      receipt.omitted_tensors = *base_extras;
      head = receipt.id;
      uploader.push({std::move(receipt), {}});
    } else {
      if (writer && !options.base_folder.empty()) {
        spdlog::info("version 0 is uploaded whole, since it differs from the base");
      }
      encoder.push({0, true});
    }
  }

  Manifest receipt_for(ManifestKind kind, const Request& request, const std::vector<std::uint64_t>& sizes) const {
    Manifest receipt;
    receipt.run_id = run_id;
    receipt.kind = kind;
    receipt.id = {request.version, version_name(request.version, tag), digest};
    receipt.parent = head;
    receipt.step = request.step;
    receipt.layout = layout_hash;
    receipt.part = rank;
    std::uint64_t offset = 0;
    for (std::size_t i = 0; i < cells.size(); offset += sizes[i++]) {
      receipt.sections.push_back({rank, cells[i].share, offset, sizes[i], hashes[i]});
    }
    return receipt;
  }

  void encode(const Request& request) {
    const Seconds began = monotonic_now();
    const ChangeLog changes = std::exchange(log, ChangeLog(live));
    const std::vector<Hash> before = hashes;
    digest = own_digest();
    last = {.version = request.version, .name = version_name(request.version, tag), .weights_hash = digest};
    std::vector<std::uint64_t> sizes;
    if (head) {
      std::uint64_t elements = 0;
      const Mapping<Bytes> part = spool([&](const ByteSink& sink) {
        for (std::size_t i = 0; i < tiles.size(); ++i) {
          const Delta delta = changes.encode(tiles[i]);
          if (delta.header().base_hash != before[i]) {
            throw Error("the weights have changed since version {} other than through the publisher", head->version);
          }
          hashes[i] = delta.header().result_hash;
          last.changed += delta.header().changed;
          elements += delta.header().elements;
          sizes.push_back(delta.bytes().size());
          sink(delta.bytes());
        }
      });
      last.bytes = part.bytes.size();
      last.density = DeltaHeader{{}, {}, {}, 0, elements, last.changed}.density();
      uploader.push({receipt_for(ManifestKind::kDelta, request, sizes), part});
    } else {
      std::ranges::transform(tiles, hashes.begin(), &Tiles::hash);
    }
    last.encode_time = monotonic_now() - began;

    if (request.anchor) {
      sizes.resize(tiles.size());
      std::ranges::transform(tiles, sizes.begin(), &Tiles::bytes);
      const Mapping<Bytes> part = spool([&](const ByteSink& sink) {
        for (const Tiles& cell : tiles) cell.stream(sink);
      });
      (head ? anchor_uploader : uploader).push({receipt_for(ManifestKind::kAnchor, request, sizes), part});
    }
    head = {last.version, last.name, digest};
  }

  // A delta is read back after its receipt is out, which keeps that off a version's way. An anchor is read back before,
  // since older versions are deleted on the strength of it.
  void upload(const Upload& job) {
    Manifest receipt = job.receipt;
    const std::string part_key = receipt.part_key(rank);
    const bool has_part = !job.part.bytes.empty(), is_anchor = receipt.kind == ManifestKind::kAnchor;
    if (has_part) {
      receipt.objects.push_back({part_file(rank), job.part.bytes.size(), hash_bytes(job.part.bytes)});
      static_cast<void>(bucket->put(part_key, source_of(job.part.bytes)));
      if (is_anchor) make_sure_of(part_key, job.part.bytes);
    }
    const std::string text = receipt.serialize(), receipt_key = receipt.receipt_key(rank);
    if (collector) {
      if (is_anchor) put_layout();
      collector->add(std::move(receipt));
    } else {
      static_cast<void>(bucket->put(receipt_key, source_of(bytes_of(text))));
      make_sure_of(receipt_key, bytes_of(text));
    }
    if (has_part && !is_anchor) make_sure_of(part_key, job.part.bytes);
  }

  void put_layout() {
    static_cast<void>(bucket->put(layout_key(layout_hash), source_of(bytes_of(layout_text))));
    make_sure_of(layout_key(layout_hash), bytes_of(layout_text));
  }

  void make_sure_of(const std::string& key, Bytes content) const {
    for (int round = 0; round < kMostRewrites; ++round) {
      if (mend(*bucket, key, content)) return;
    }
    throw Error("{} reads back damaged however often it is written", url_of(*bucket, key));
  }

  void wait_for_encoder() {
    encoder.wait_idle();
    uploader.check_healthy();
    anchor_uploader.check_healthy();
    if (collector) collector->check_healthy();
  }

  std::optional<std::size_t> logged_tensor(std::size_t tensor) const {
    if (!writable) throw Error("the weights are read-only until begin_writes() is called");
    return log_index.at(tensor);
  }

  const WeightPublisherOptions options;
  const ShardLayout layout;
  const std::string layout_text;
  const Hash layout_hash;
  const std::uint32_t rank;
  const LiveWeights live;
  const Boxes boxes;
  const std::vector<ShardLayout::Cell> cells;
  std::vector<Tiles> tiles;
  // Empty for a tensor that another rank publishes.
  std::vector<std::optional<std::size_t>> log_index;
  ChangeLog log;
  std::optional<std::vector<std::string>> base_extras;
  std::shared_ptr<const Files> model_files = std::make_shared<Files>();

  // From rank 0.
  std::string tag;
  std::string run_id;
  Version anchor_interval = 0;
  std::optional<Version> inherited;

  // The caller's.
  Version handed_over = 0;
  bool anchor_requested = false;
  bool writable = false;

  // The encoder's. The hashes are of the cells, and the digest and the head's hash are of this rank's part alone.
  std::vector<Hash> hashes;
  Hash digest;
  std::optional<VersionId> head;
  EncodedVersion last;

  std::stop_source stop;
  const std::shared_ptr<Bucket> bucket;
  // Each feeds those above it, and so must stop first. The optional ones are rank 0's.
  std::optional<RunWriter> writer;
  std::optional<PartCollector> collector;
  Worker<Upload> anchor_uploader;
  Worker<Upload> uploader;
  Worker<Request> encoder;
  std::optional<RunWriter::Closer> closer;
};

ShardPublisher::ShardPublisher(const std::shared_ptr<Bucket>& bucket, ShardLayout layout, std::uint32_t rank,
                               const std::vector<MutableTensorView>& weights, Boxes boxes,
                               const WeightPublisherOptions& options)
    : state_(std::make_unique<State>(bucket, std::move(layout), rank, weights, std::move(boxes), options)) {}

ShardPublisher::~ShardPublisher() = default;

std::string ShardPublisher::greeting() const {
  const State& state = *state_;
  record::json greeting = {
      {"layout", state.layout_hash.hex()}, {"digest", state.digest.hex()}, {"is_base", state.base_extras.has_value()}};
  if (state.writer) {
    const Version interval = state.options.anchor_interval;
    greeting["tag"] = state.writer->tag();
    greeting["run_id"] = state.options.run_id;
    greeting["anchor_interval"] = interval > 0 ? interval : kShardedAnchorInterval;
    greeting["published"] = state.writer->published();
    // Deltas of one chain all have the same cells.
    if (const auto& id = state.writer->inherited(); id && state.writer->inherited_layout() == state.layout_hash) {
      greeting["head"] = {{"version", id->version}, {"name", id->name}, {"hash", id->weights_hash->hex()}};
    }
  }
  return greeting.dump();
}

void ShardPublisher::start(const std::vector<std::string>& greetings) {
  if (greetings.size() != state_->layout.ranks() || !state_->tag.empty()) {
    throw BadInput("a publisher starts once, with the greetings of all {} ranks", state_->layout.ranks());
  }
  std::vector<record::json> parsed;
  parsed.reserve(greetings.size());
  for (const std::string& greeting : greetings) parsed.push_back(record::json::parse(greeting));
  state_->start(parsed);
}

void ShardPublisher::begin_writes() {
  state_->wait_for_encoder();
  state_->writable = true;
}

void ShardPublisher::write(std::size_t tensor, std::size_t first, Bytes values) {
  if (const auto index = state_->logged_tensor(tensor)) state_->log.write(*index, first, values);
}

void ShardPublisher::write_at(std::size_t tensor, std::span<const std::int64_t> positions, Bytes values) {
  if (const auto index = state_->logged_tensor(tensor)) state_->log.write_at(*index, positions, values);
}

std::string ShardPublisher::publish(Version version, std::optional<std::int64_t> step) {
  State& state = *state_;
  if (state.tag.empty()) throw Error("the publisher has not been started");
  check_next_version(version, state.handed_over);
  state.wait_for_encoder();
  const bool anchor =
      state.anchor_requested || version / state.anchor_interval > state.handed_over / state.anchor_interval;
  state.uploader.wait_for_fewer_than(kMostVersionsUnderWay);
  if (anchor) state.anchor_uploader.wait_for_fewer_than(kMostAnchorsUnderWay);
  state.encoder.push({version, anchor, step});
  state.writable = state.anchor_requested = false;
  state.handed_over = version;
  return version_name(version, state.tag);
}

EncodedVersion ShardPublisher::encoded() {
  state_->wait_for_encoder();
  return state_->last;
}

void ShardPublisher::flush() {
  state_->encoder.wait_idle();
  state_->uploader.wait_idle();
  state_->anchor_uploader.wait_idle();
  if (!state_->collector) return;
  state_->collector->wait_idle();
  state_->writer->wait_until_tidy();
}

Version ShardPublisher::published() const { return state_->writer ? state_->writer->published() : -1; }

std::optional<Version> ShardPublisher::inherited() const { return state_->inherited; }

}  // namespace noria
