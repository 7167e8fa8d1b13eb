#include "noria/resume/checkpoints.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <charconv>
#include <ranges>

#include "noria/sync/objects.h"
#include "noria/sync/record.h"

namespace noria::resume {
namespace {

using record::json;

constexpr std::string_view kFolder = kCheckpointFolder;
constexpr std::uint64_t kCheckpointFormat = 2;
// A file of its own, because the ledger can outgrow a record.
constexpr const char* kProgressFile = "progress.json";

std::string record_key(CheckpointId id) { return fmt::format("{}/{}.json", kFolder, id.name()); }

std::string file_key(CheckpointId id, const std::string& file) {
  return fmt::format("{}/{}/{}", kFolder, id.name(), file);
}

// Empty for a foreign key.
std::optional<CheckpointId> id_of(const std::string& key) {
  CheckpointId id;
  const char* const end = key.data() + key.size();
  const char* separator = key.data() + kFolder.size();
  for (std::int64_t* number : {&id.generation, &id.step, &id.serial}) {
    if (separator != end) separator = std::from_chars(separator + 1, end, *number).ptr;
  }
  return key == record_key(id) || key.starts_with(file_key(id, "")) ? std::optional(id) : std::nullopt;
}

std::vector<CheckpointId> finished_among(const std::vector<std::string>& keys) {
  std::vector<CheckpointId> ids;
  for (const std::string& key : keys) {
    if (const std::optional<CheckpointId> id = id_of(key); id && key == record_key(*id)) ids.push_back(*id);
  }
  std::ranges::sort(ids);
  return ids;
}

std::string serialize(const Progress& progress) {
  json fields{{"step", progress.step},
              {"version", progress.version},
              {"elapsed_s", progress.elapsed_s},
              {"next_prompt", progress.prompts.next},
              {"open_prompts", progress.prompts.open}};
  if (progress.peak_reward) fields["peak_reward"] = *progress.peak_reward;
  if (progress.sound_step) fields["sound_step"] = *progress.sound_step;
  for (const CheckpointId id : progress.protected_checkpoints) fields["protected"].push_back(id.name());
  return record::serialize(fields, kCheckpointFormat);
}

Progress read_progress(const json& fields) {
  const auto count = [&](const char* key) {
    return static_cast<std::int64_t>(record::read_count(fields, key, INT64_MAX));
  };
  Progress progress{count("step"),
                    count("version"),
                    fields.at("elapsed_s").get<double>(),
                    {count("next_prompt"), fields.at("open_prompts").get<std::set<std::int64_t>>()}};
  if (fields.value("peak_reward", json()).is_number()) progress.peak_reward = fields.at("peak_reward").get<double>();
  if (fields.contains("sound_step")) progress.sound_step = count("sound_step");
  for (const std::string& name : fields.value("protected", std::vector<std::string>())) {
    if (const auto id = id_of(fmt::format("{}/{}.json", kFolder, name))) progress.protected_checkpoints.push_back(*id);
  }
  return progress;
}

}  // namespace

std::string CheckpointId::name() const { return fmt::format("{:06}-{:010}-{}", generation, step, serial); }

void Snapshot::read_log(const std::string& file, const ByteSink& sink) const {
  const auto& [last_segment, tail] = logs.at(file);
  try {
    if (last_segment) read_log_segments(*bucket, *last_segment, sink);
  } catch (const Error&) {
    sink(bytes_of(tail));
    throw;
  }
  sink(bytes_of(tail));
}

void write_checkpoint(Bucket& bucket, CheckpointId id, const Progress& progress, const ByteSource& state,
                      const Logs& logs) {
  std::vector<ObjectRef> objects;
  const auto put = [&](const std::string& file, const ByteSource& content) {
    objects.push_back(put_object(bucket, file_key(id, file), file, content));
  };
  put(kProgressFile, source_of(bytes_of(serialize(progress))));
  put(kStateFile, state);
  json segments = json::object();
  for (const auto& [file, tail] : logs) {
    put(file, source_of(bytes_of(tail.bytes)));
    if (tail.last_segment) segments[file] = tail.last_segment->hex();
  }
  const json fields{{"objects", record::write_objects(objects)}, {"log_segments", segments}};
  put_object(bucket, record_key(id), "", source_of(bytes_of(record::serialize(fields, kCheckpointFormat))));
}

std::vector<CheckpointId> list_checkpoints(Bucket& bucket) { return finished_among(bucket.list(std::string(kFolder))); }

Snapshot read_checkpoint(const std::shared_ptr<Bucket>& bucket, CheckpointId id, bool with_state) {
  const std::string origin = url_of(*bucket, record_key(id));
  Snapshot snapshot{id, {}, {}, {}, bucket};
  const auto read_record = [&](const json& fields) {
    for (const auto& [file, hash] : fields.value("log_segments", std::map<std::string, std::string>())) {
      snapshot.logs[record::read_name(file)].last_segment = record::read_hash(hash);
    }
    return record::read_objects(fields.at("objects"));
  };
  const std::vector<ObjectRef> objects =
      record::parse(fetch_record(*bucket, record_key(id)), origin, read_record, kCheckpointFormat);
  for (const char* file : {kProgressFile, kStateFile}) {
    if (std::ranges::count(objects, file, &ObjectRef::file) != 1) throw Corrupt("{} does not name {}", origin, file);
  }
  std::string progress;
  for (const ObjectRef& object : objects) {
    const auto fetch = [&](const ByteSink& sink) { fetch_object(*bucket, file_key(id, object.file), object, sink); };
    if (object.file != kStateFile) {
      std::string& text = object.file == kProgressFile ? progress : snapshot.logs[object.file].bytes;
      fetch([&](Bytes piece) { text += text_of(piece); });
    } else if (with_state) {
      snapshot.state = spool(fetch);
    }
  }
  snapshot.progress = record::parse(progress, origin, read_progress, kCheckpointFormat);
  return snapshot;
}

std::optional<Snapshot> read_newest_checkpoint(const std::vector<std::shared_ptr<Bucket>>& buckets, bool with_state,
                                               std::optional<std::int64_t> step) {
  std::multimap<CheckpointId, std::shared_ptr<Bucket>, std::greater<>> candidates;
  for (const std::shared_ptr<Bucket>& bucket : buckets) {
    for (const CheckpointId id : list_checkpoints(*bucket)) {
      if (id.step == step.value_or(id.step)) candidates.emplace(id, bucket);
    }
  }
  std::string problem;
  for (const auto& [id, bucket] : candidates) {
    try {
      return read_checkpoint(bucket, id, with_state);
    } catch (const NotFound& error) {
      problem = error.what();
    } catch (const Corrupt& error) {
      problem = error.what();
    }
    spdlog::warn("passing over the checkpoint of step {}: {}", id.step, problem);
  }
  if (candidates.empty()) return std::nullopt;
  throw Corrupt("no checkpoint can be read: {}", problem);
}

std::vector<CheckpointId> prune_checkpoints(Bucket& bucket, CheckpointId newest, std::size_t keep,
                                            const std::set<CheckpointId>& also) {
  const std::vector<std::string> keys = bucket.list(std::string(kFolder));
  std::set<CheckpointId> kept{newest};
  const std::vector<CheckpointId> finished = finished_among(keys);
  for (std::size_t newer = 1; const CheckpointId id : std::views::reverse(finished)) {
    if (id >= newest) continue;
    if (keep == 0 || newer++ < keep || also.contains(id)) {
      kept.insert(id);
    } else {
      // Records go first, so that whatever is still listed can still be read.
      bucket.remove(record_key(id));
    }
  }
  for (const std::string& key : keys) {
    const std::optional<CheckpointId> id = id_of(key);
    if (id && *id < newest && !kept.contains(*id) && key != record_key(*id)) bucket.remove(key);
  }
  return {kept.begin(), kept.end()};
}

}  // namespace noria::resume
