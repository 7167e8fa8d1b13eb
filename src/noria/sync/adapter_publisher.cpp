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
        uploader(
            "uploading to " + bucket->url(), options.timeout,
            [this](Upload upload) { write(ManifestKind::kAdapter, std::move(upload)); }, options.scheduler) {
    if (head && head->weights_hash) throw BadInput("the run in {} has full weights, not adapters", bucket->url());
    if (writer.published() < 0) write(ManifestKind::kBase, {{0, writer.name_for(0), {}}, {}});
    handed_over = writer.published();
  }

  void write(ManifestKind kind, Upload upload) {
    Manifest manifest;
    manifest.kind = kind;
    manifest.id = upload.id;
    manifest.parent = head;
    writer.write(std::move(manifest), contents_of(std::make_shared<const Files>(std::move(upload.files))));
    head = upload.id;
  }

  RunWriter writer;
  std::optional<VersionId> head;  // The uploader's, once there is a job.
  Version handed_over = 0;
  Worker<Upload> uploader;
  RunWriter::Closer closer{writer};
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

void AdapterPublisher::flush() {
  state_->uploader.wait_idle();
  state_->writer.wait_until_tidy();
}

Version AdapterPublisher::published() const { return state_->writer.published(); }

}  // namespace noria
