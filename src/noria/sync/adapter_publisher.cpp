#include "noria/sync/adapter_publisher.h"

#include "noria/sync/run_writer.h"
#include "noria/sync/worker.h"

namespace noria {

struct AdapterPublisher::State {
  struct Upload {
    VersionId id;
    Files files;
  };

  State(const std::shared_ptr<Bucket>& bucket, const PublisherOptions& options)
      : writer(bucket, options),
        head(writer.inherited()),
        uploader("uploading to " + bucket->url(), options.timeout,
                 [this](const Upload& upload) { write(ManifestKind::kAdapter, upload); }) {
    if (head && head->weights_hash) throw BadInput("the run in {} has full weights, not adapters", bucket->url());
    if (!head) write(ManifestKind::kBase, {{0, writer.name_for(0), {}}, {}});
    handed_over = head->version;
  }

  void write(ManifestKind kind, const Upload& upload) {
    Manifest manifest;
    manifest.kind = kind;
    manifest.id = upload.id;
    manifest.parent = head;
    std::map<std::string, Bytes> objects;
    for (const auto& [file, content] : upload.files) objects.emplace(file, bytes_of(content));
    writer.write(std::move(manifest), objects);
    head = upload.id;
  }

  RunWriter writer;
  std::optional<VersionId> head;  // The uploader's, once there is a job.
  Version handed_over = 0;
  Worker<Upload> uploader;
};

AdapterPublisher::AdapterPublisher(const std::shared_ptr<Bucket>& bucket, const PublisherOptions& options)
    : state_(std::make_unique<State>(bucket, options)) {}

AdapterPublisher::~AdapterPublisher() = default;

std::string AdapterPublisher::publish(Version version, Files files) {
  check_next_version(version, state_->handed_over);
  if (files.empty()) throw BadInput("the adapter of version {} has no files", version);
  for (const auto& [file, content] : files) {
    if (!is_plain_name(file)) throw BadInput("'{}' is not a plain file name", file);
  }
  std::string name = state_->writer.name_for(version);
  state_->uploader.take_back([](const State::Upload&) { return true; });
  state_->uploader.push({{version, name, {}}, std::move(files)});
  state_->handed_over = version;
  return name;
}

void AdapterPublisher::flush() { state_->uploader.wait_idle(); }

Version AdapterPublisher::published() const { return state_->writer.published(); }

}  // namespace noria
