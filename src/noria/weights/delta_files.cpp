#include "noria/weights/delta_files.h"

#include <algorithm>
#include <array>

#include "noria/base/error.h"
#include "noria/base/files.h"
#include "noria/weights/checkpoint.h"
#include "noria/weights/replay.h"
#include "noria/weights/rewrite.h"
#include "noria/weights/trl_delta.h"

namespace noria {
namespace {

namespace fs = std::filesystem;

// A delta of any format.
struct OpenDelta {
  DeltaSummary summary;
  std::optional<Delta> own;
  std::optional<TrlDelta> trl;

  explicit OpenDelta(const fs::path& path) {
    const Safetensors file = Safetensors::open(path);
    if (TrlDelta::recognises(file)) {
      trl.emplace(file);
      summary = {std::string(trl->format()), 1, file.bytes().size(), trl->changed(), trl->elements(), trl->base_hash(),
                 trl->result_hash()};
    } else {
      const DeltaHeader& header = own.emplace(file).header();
      summary = {std::string(kDeltaFormat), header.format_version, file.bytes().size(), header.changed,
                 header.elements,           header.base_hash,      header.result_hash};
    }
  }
};

void check_not_overwritten(const fs::path& input, const fs::path& output) {
  if (std::error_code absent; fs::equivalent(input, output, absent)) {
    throw BadInput("the output would overwrite the input {}", input.string());
  }
}

SafetensorsPlan plan_of(const Safetensors& shard) {
  SafetensorsPlan plan{.header = {}, .tensors = shard.tensors()};
  std::ranges::sort(plan.tensors, {}, [](const TensorView& tensor) { return tensor.data.data(); });
  std::size_t header_size = shard.bytes().size();
  for (const TensorView& tensor : plan.tensors) header_size -= tensor.data.size();
  plan.header = text_of(shard.bytes().first(header_size));
  return plan;
}

// Weights in other formats would be stale, so they stay behind.
void copy_other_files(const fs::path& from, const fs::path& to) {
  constexpr std::array kWeightExtensions = {".safetensors", ".bin", ".pt", ".pth", ".gguf", ".onnx", ".h5", ".msgpack"};
  for (const fs::directory_entry& entry : fs::directory_iterator(from)) {
    if (entry.is_regular_file() && std::ranges::count(kWeightExtensions, entry.path().extension()) == 0) {
      write_file(to / entry.path().filename(), [&](const ByteSink& sink) { read_file(entry.path(), sink); });
    }
  }
}

void check_base(const Weights& weights, const fs::path& path, const DeltaSummary& delta) {
  if (!delta.base_hash) return;
  const Hash hash = weights.hash();
  if (hash == delta.base_hash) return;
  throw BadInput("{} is not the base of this delta{}: its hash is {}, and the base's is {}", path.string(),
                 hash == delta.result_hash ? " but its result" : "", hash.hex(), delta.base_hash->hex());
}

}  // namespace

void diff_checkpoints(const fs::path& before, const fs::path& after, const fs::path& output, DeltaFormat format) {
  const PendingOutput pending(output, PendingOutput::Kind::kFile);
  const Checkpoint old_files = Checkpoint::open(before);
  const Checkpoint new_files = Checkpoint::open(after);
  for (const Checkpoint* input : {&old_files, &new_files}) {
    for (const Safetensors& shard : input->shards()) check_not_overwritten(shard.origin(), output);
  }
  const Weights old_weights(old_files.tensors());
  const Weights new_weights(new_files.tensors());
  check_same_layout(old_weights, before.string(), new_weights, after.string());
  if (format == DeltaFormat::kTrl) {
    write_file(pending.path(), [&](const ByteSink& sink) { TrlDelta::write(old_weights, new_weights, sink); });
  } else {
    write_file(pending.path(), text_of(Delta::between(old_weights, new_weights).bytes()));
  }
  pending.commit();
}

void apply_delta(const fs::path& before, const fs::path& delta, const fs::path& output) {
  check_not_overwritten(delta, output);
  const OpenDelta changes(delta);
  const Checkpoint checkpoint = Checkpoint::open(before);
  const bool is_folder = fs::is_directory(before);
  const PendingOutput pending(output, is_folder ? PendingOutput::Kind::kFolder : PendingOutput::Kind::kFile);
  const Weights weights(checkpoint.tensors());
  changes.own ? changes.own->check_fits(weights) : changes.trl->check_fits(weights);
  check_base(weights, before, changes.summary);

  std::vector<RewrittenFile> files;
  for (const Safetensors& shard : checkpoint.shards()) {
    files.push_back(
        {is_folder ? pending.path() / fs::path(shard.origin()).filename() : pending.path(), plan_of(shard)});
  }
  const Hash result = rewrite_weights(weights, files, [&](std::size_t chunk, const ByteSink& sink) {
    return changes.own ? replay_chunk(weights, chunk, {&*changes.own, 1}, sink)
                       : changes.trl->replay_chunk(weights, chunk, sink);
  });
  if (result != changes.summary.result_hash.value_or(result)) {
    throw Corrupt("the delta {} is damaged: its result does not have the hash that it names", delta.string());
  }
  if (is_folder) copy_other_files(before, pending.path());
  pending.commit();
}

DeltaSummary inspect_delta(const fs::path& delta) { return OpenDelta(delta).summary; }

}  // namespace noria
