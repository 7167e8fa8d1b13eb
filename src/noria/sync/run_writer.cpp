#include "noria/sync/run_writer.h"

#include <spdlog/spdlog.h>

#include "noria/base/error.h"
#include "noria/sync/objects.h"

namespace noria {
namespace {

// A damaged manifest must not keep a run from being resumed.
std::optional<Manifest> newest_readable(Catalog& catalog) {
  for (auto key = catalog.keys().rbegin(); key != catalog.keys().rend(); ++key) {
    try {
      return catalog.read(*key);
    } catch (const Retryable&) {
      throw;
    } catch (const Error& error) {
      spdlog::warn("passing over a manifest: {}", error.what());
    }
  }
  return std::nullopt;
}

}  // namespace

RunWriter::RunWriter(const std::shared_ptr<Bucket>& bucket, PublisherOptions options, std::function<void()> on_damage)
    : options_(std::move(options)),
      bucket_(stoppable(bucket, stop_.get_token())),
      janitor_(bucket_, options_, std::move(on_damage)) {
  claim();
  bucket_->discard_unfinished(kObjectFolder);
}

void RunWriter::claim() {
  if (options_.run_id.empty()) throw BadInput("a publisher needs a run id");
  const auto check_owner = [&](const std::string& owner) {
    if (owner != options_.run_id) {
      throw BadInput("the bucket {} already holds run {}; choose an empty one or delete it", bucket_->url(), owner);
    }
  };
  bucket_->check_writable();
  Catalog catalog(bucket_);
  catalog.refresh();
  published_ = catalog.newest().value_or(-1);
  if (const std::optional<Manifest> newest = newest_readable(catalog)) {
    check_owner(newest->run_id);
    inherited_ = newest->id;
    inherited_layout_ = newest->layout;
  }
  const std::string claim = serialize_claim(options_.run_id);
  if (!bucket_->put(kRunKey, source_of(bytes_of(claim)))) {
    check_owner(parse_claim(fetch_record(*bucket_, kRunKey), url_of(*bucket_, kRunKey)));
  }
}

// A key that is taken may be this very write, repeated after its acknowledgement was lost. Other content is damage if
// the key can only be this publisher's.
bool RunWriter::create(const std::string& key, Bytes content, bool is_own) {
  if (bucket_->put(key, source_of(content)) || holds(*bucket_, key, content)) return true;
  if (!is_own) return false;
  bucket_->remove(key);
  static_cast<void>(bucket_->put(key, source_of(content)));
  return true;
}

void RunWriter::write(Manifest manifest, Contents contents) {
  manifest.run_id = options_.run_id;
  manifest.base_model = options_.base_model;
  if (options_.step_of) manifest.step = options_.step_of(manifest.id.version);
  const std::size_t uploaded = manifest.objects.size();
  for (const auto& [file, content] : contents) manifest.objects.push_back({file, content.bytes.size(), {}});
  const auto check_ownership = [&] {
    if (options_.check_ownership) options_.check_ownership();
  };
  // Beside the uploads the check costs no round trip. An anchor's can take minutes, by when it would be out of date.
  const bool is_slow = manifest.kind == ManifestKind::kAnchor;
  side_by_side(*bucket_, contents.size() + (is_slow ? 0 : 1), [&](std::size_t i) {
    if (i == contents.size()) return check_ownership();
    ObjectRef& object = manifest.objects[uploaded + i];
    const Bytes content = contents.at(object.file).bytes;
    object.hash = hash_bytes(content);
    create(manifest.key_of(object), content, true);
  });
  if (is_slow) check_ownership();

  const bool is_new = manifest.id.version > published_;
  if (!create(manifest.key(), bytes_of(manifest.serialize()), !is_new)) {
    throw Error("another trainer has published version {} to {}", manifest.id.version, bucket_->url());
  }
  if (is_new) {
    published_ = manifest.id.version;
    if (options_.on_published) options_.on_published(manifest.id.version);
  }
  janitor_.add(std::move(manifest), std::move(contents));
}

Contents contents_of(const std::shared_ptr<const Files>& files) {
  Contents contents;
  for (const auto& [file, content] : *files) contents[file] = {bytes_of(content), files};
  return contents;
}

void check_next_version(Version version, Version previous) {
  if (version <= previous || version > kMaxVersion) {
    throw BadInput("cannot publish version {}: it must be from {} to {}", version, previous + 1, kMaxVersion);
  }
}

}  // namespace noria
