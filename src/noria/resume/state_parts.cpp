#include "noria/resume/state_parts.h"

#include <spdlog/spdlog.h>

#include <algorithm>

#include "noria/sync/objects.h"

namespace noria::resume {
namespace {

bool has_same_rows(const TensorSpec& one, const TensorSpec& other) {
  return one.dtype == other.dtype && one.shape.size() == other.shape.size() && !one.shape.empty() &&
         std::equal(one.shape.begin() + 1, one.shape.end(), other.shape.begin() + 1);
}

// Its data has the right size, and only planning may look at it.
TensorView joined_view(TensorView tensor, std::span<const Safetensors> later_parts) {
  for (const Safetensors& part : later_parts) {
    const TensorView* rows = part.find(tensor.name);
    if (rows == nullptr && tensor.shape.empty()) continue;
    if (rows == nullptr || !has_same_rows(*rows, tensor) || rows->shape[0] > INT64_MAX - tensor.shape[0]) {
      throw Corrupt("{} lacks {}, or has it in another shape", part.origin(), tensor.name);
    }
    tensor.shape[0] += rows->shape[0];
    tensor.data = Bytes(tensor.data.data(), tensor.data.size() + rows->data.size());
  }
  return tensor;
}

}  // namespace

Metadata state_metadata(std::int64_t steps) {
  return {{"format", "pt"}, {"noria_optimizer_version", "1"}, {"step", std::to_string(steps)}};
}

std::string part_file(std::size_t index, std::size_t count) {
  return fmt::format("state-{:05}-of-{:05}.safetensors", index + 1, count);
}

StatePart::StatePart(std::vector<TensorView> tensors, std::int64_t steps)
    : tensors_(std::move(tensors)), steps_(steps) {
  try {
    copy_ = spool([this](const ByteSink& sink) { write(sink); });
    tensors_.clear();
  } catch (const NoScratchSpace& error) {
    spdlog::warn("training waits for the checkpoint's upload: {}", error.what());
  }
}

void StatePart::write(const ByteSink& sink) const {
  is_copy() ? sink(copy_.bytes) : write_safetensors(tensors_, state_metadata(steps_), sink);
}

ObjectRef StatePart::upload(Bucket& bucket, const std::string& folder, const std::string& file, bool read_back) const {
  const std::string key = fmt::format("{}/{}", folder, file);
  ObjectRef object = put_object(bucket, key, file, [this](const ByteSink& sink) { write(sink); });
  if (read_back) fetch_object(bucket, key, object, [](Bytes) {});
  return object;
}

Safetensors fetch_part(Bucket& bucket, const std::string& folder, const ObjectRef& part) {
  const std::string key = fmt::format("{}/{}", folder, part.file);
  const Mapping<Bytes> file = spool([&](const ByteSink& sink) { fetch_object(bucket, key, part, sink); });
  return Safetensors::parse(file.bytes, url_of(bucket, key), file.owner);
}

Mapping<Bytes> join_parts(const std::vector<Safetensors>& parts) {
  const Safetensors& first = parts.at(0);
  std::vector<TensorView> joined;
  for (const TensorView& tensor : first.tensors()) joined.push_back(joined_view(tensor, std::span(parts).subspan(1)));
  const SafetensorsPlan plan = plan_safetensors(joined, first.metadata());
  return spool([&](const ByteSink& sink) {
    sink(bytes_of(plan.header));
    for (const TensorView& tensor : plan.tensors) {
      for (const Safetensors& part : parts) {
        if (const TensorView* rows = part.find(tensor.name)) sink(rows->data);
      }
    }
  });
}

}  // namespace noria::resume
