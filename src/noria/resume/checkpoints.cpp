#include "noria/resume/checkpoints.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <charconv>
#include <ranges>

#include "noria/resume/state_parts.h"
#include "noria/sync/objects.h"
#include "noria/sync/record.h"

namespace noria::resume {
namespace {

using record::json;

constexpr std::string_view kFolder = kCheckpointFolder;
constexpr std::uint64_t kCheckpointFormat = 3;
// A file of its own, because the ledger can outgrow a record.
constexpr const char* kProgressFile = "progress.json";

std::string record_key(CheckpointId id) { return fmt::format("{}/{}.json", kFolder, id.name()); }

std::string file_key(CheckpointId id, const std::string& file) { return fmt::format("{}/{}", id.folder(), file); }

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

// `fields` are the record's, beside those of the files.
void write_files_and_record(Bucket& bucket, CheckpointId id, const Progress& progress, std::vector<ObjectRef> objects,
                            const Logs& logs, json fields) {
  const auto put = [&](const std::string& file, std::string_view content) {
    objects.push_back(put_object(bucket, file_key(id, file), file, source_of(bytes_of(content))));
  };
  put(kProgressFile, serialize(progress));
  json segments = json::object();
  for (const auto& [file, tail] : logs) {
    put(file, tail.bytes);
    if (tail.last_segment) segments[file] = tail.last_segment->hex();
  }
  fields.update({{"objects", record::write_objects(objects)}, {"log_segments", segments}});
  put_object(bucket, record_key(id), "", source_of(bytes_of(record::serialize(fields, kCheckpointFormat))));
}

Mapping<Bytes> fetch_state(const Snapshot& snapshot) {
  const ObjectRef& first = snapshot.state_files.front();
  if (first.file == kStateFile) {
    return spool(
        [&](const ByteSink& sink) { fetch_object(*snapshot.bucket, file_key(snapshot.id, first.file), first, sink); });
  }
  std::vector<Safetensors> parts;
  parts.reserve(snapshot.state_files.size());
  for (const ObjectRef& part : snapshot.state_files) {
    parts.push_back(fetch_part(*snapshot.bucket, snapshot.id.folder(), part));
  }
  return join_parts(parts);
}

}  // namespace

std::string CheckpointId::name() const { return fmt::format("{:06}-{:010}-{}", generation, step, serial); }

std::string CheckpointId::folder() const { return fmt::format("{}/{}", kFolder, name()); }

void Snapshot::verify_state() const {
  for (const ObjectRef& object : state_files) fetch_object(*bucket, file_key(id, object.file), object, [](Bytes) {});
}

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
  const ObjectRef whole = put_object(bucket, file_key(id, kStateFile), kStateFile, state);
  write_files_and_record(bucket, id, progress, {whole}, logs, json::object());
}

void write_sharded_checkpoint(Bucket& bucket, CheckpointId id, const Progress& progress, const StateUpload& parts,
                              const Logs& logs) {
  const std::vector<ObjectRef> stored = parts(id.folder());
  write_files_and_record(bucket, id, progress, stored, logs, {{"state_parts", stored.size()}});
}

std::vector<CheckpointId> list_checkpoints(Bucket& bucket) { return finished_among(bucket.list(std::string(kFolder))); }

Snapshot read_checkpoint(const std::shared_ptr<Bucket>& bucket, CheckpointId id, bool with_state,
                         const PartLoader& load_parts) {
  const std::string origin = url_of(*bucket, record_key(id));
  Snapshot snapshot{id, {}, {}, {}, {}, bucket};
  std::size_t parts = 0;
  const auto read_record = [&](const json& fields) {
    for (const auto& [file, hash] : fields.value("log_segments", std::map<std::string, std::string>())) {
      snapshot.logs[record::read_name(file)].last_segment = record::read_hash(hash);
    }
    if (fields.contains("state_parts")) parts = record::read_count(fields, "state_parts", fields.at("objects").size());
    return record::read_objects(fields.at("objects"));
  };
  std::vector<ObjectRef> objects =
      record::parse(fetch_record(*bucket, record_key(id)), origin, read_record, kCheckpointFormat);
  const auto take = [&](const std::string& file) {
    if (std::ranges::count(objects, file, &ObjectRef::file) != 1) throw Corrupt("{} does not name {}", origin, file);
    const auto found = std::ranges::find(objects, file, &ObjectRef::file);
    ObjectRef object = *found;
    objects.erase(found);
    return object;
  };
  const auto fetch_text = [&](const ObjectRef& object) {
    std::string text;
    fetch_object(*bucket, file_key(id, object.file), object, [&](Bytes piece) { text += text_of(piece); });
    return text;
  };
  if (parts == 0) snapshot.state_files.push_back(take(kStateFile));
  for (std::size_t i = 0; i < parts; ++i) snapshot.state_files.push_back(take(part_file(i, parts)));
  snapshot.progress = record::parse(fetch_text(take(kProgressFile)), origin, read_progress, kCheckpointFormat);
  for (const ObjectRef& log : objects) snapshot.logs[log.file].bytes = fetch_text(log);
  if (with_state && parts > 0 && load_parts) {
    load_parts(snapshot);
  } else if (with_state) {
    snapshot.state = fetch_state(snapshot);
  }
  return snapshot;
}

std::optional<Snapshot> read_newest_checkpoint(const std::vector<std::shared_ptr<Bucket>>& buckets, bool with_state,
                                               std::optional<std::int64_t> step, const PartLoader& load_parts) {
  std::multimap<CheckpointId, std::shared_ptr<Bucket>, std::greater<>> candidates;
  for (const std::shared_ptr<Bucket>& bucket : buckets) {
    for (const CheckpointId id : list_checkpoints(*bucket)) {
      if (id.step == step.value_or(id.step)) candidates.emplace(id, bucket);
    }
  }
  std::string problem;
  for (const auto& [id, bucket] : candidates) {
    try {
      return read_checkpoint(bucket, id, with_state, load_parts);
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
