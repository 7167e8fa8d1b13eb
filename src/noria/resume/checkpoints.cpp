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
  return record::serialize({{"step", progress.step},
                            {"version", progress.version},
                            {"elapsed_s", progress.elapsed_s},
                            {"next_prompt", progress.prompts.next},
                            {"open_prompts", progress.prompts.open}});
}

Progress read_progress(const json& fields) {
  const auto count = [&](const char* key) {
    return static_cast<std::int64_t>(record::read_count(fields, key, INT64_MAX));
  };
  return {count("step"),
          count("version"),
          fields.at("elapsed_s").get<double>(),
          {count("next_prompt"), fields.at("open_prompts").get<std::set<std::int64_t>>()}};
}

ObjectRef put_checked(Bucket& bucket, const std::string& key, const std::string& file, Bytes content) {
  ObjectRef object{file, content.size(), hash_bytes(content)};
  // A key that is taken may be this very write, repeated after its acknowledgement was lost.
  if (!bucket.put(key, source_of(content))) fetch_object(bucket, key, object, [](Bytes) {});
  return object;
}

}  // namespace

std::string CheckpointId::name() const { return fmt::format("{:06}-{:010}-{}", generation, step, serial); }

void write_checkpoint(Bucket& bucket, CheckpointId id, const Snapshot& snapshot) {
  const std::string progress = serialize(snapshot.progress);
  std::vector<ObjectRef> objects{put_checked(bucket, file_key(id, kProgressFile), kProgressFile, bytes_of(progress))};
  for (const auto& [file, content] : snapshot.files) {
    objects.push_back(put_checked(bucket, file_key(id, file), file, content.bytes));
  }
  const std::string text = record::serialize({{"objects", record::write_objects(objects)}});
  put_checked(bucket, record_key(id), "", bytes_of(text));
}

std::vector<CheckpointId> list_checkpoints(Bucket& bucket) { return finished_among(bucket.list(std::string(kFolder))); }

Snapshot read_checkpoint(Bucket& bucket, CheckpointId id, bool with_state) {
  const std::string origin = url_of(bucket, record_key(id));
  const std::vector<ObjectRef> objects =
      record::parse(fetch_record(bucket, record_key(id)), origin,
                    [](const json& fields) { return record::read_objects(fields.at("objects")); });
  for (const char* file : {kProgressFile, kStateFile}) {
    if (std::ranges::count(objects, file, &ObjectRef::file) != 1) throw Corrupt("{} does not name {}", origin, file);
  }
  MappedFiles files;
  for (const ObjectRef& object : objects) {
    if (object.file == kStateFile && !with_state) continue;
    const std::string key = file_key(id, object.file);
    files[object.file] = spool([&](const ByteSink& sink) { fetch_object(bucket, key, object, sink); });
  }
  const auto progress = files.extract(kProgressFile);
  return {record::parse(text_of(progress.mapped().bytes), origin, read_progress), std::move(files)};
}

std::optional<Snapshot> read_newest_checkpoint(const std::vector<std::shared_ptr<Bucket>>& buckets, bool with_state) {
  std::multimap<CheckpointId, Bucket*, std::greater<>> candidates;
  for (const std::shared_ptr<Bucket>& bucket : buckets) {
    for (const CheckpointId id : list_checkpoints(*bucket)) candidates.emplace(id, bucket.get());
  }
  std::string problem;
  for (const auto& [id, bucket] : candidates) {
    try {
      return read_checkpoint(*bucket, id, with_state);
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

void prune_checkpoints(Bucket& bucket, CheckpointId newest, std::size_t keep) {
  const std::vector<std::string> keys = bucket.list(std::string(kFolder));
  std::set<CheckpointId> kept{newest};
  const std::vector<CheckpointId> finished = finished_among(keys);
  for (const CheckpointId id : std::views::reverse(finished)) {
    if (id >= newest) continue;
    if (keep == 0 || kept.size() < keep) {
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
}

}  // namespace noria::resume
