#include "noria/resume/results.h"

#include <spdlog/spdlog.h>

#include <algorithm>

#include "noria/base/files.h"
#include "noria/base/mapping.h"
#include "noria/sync/objects.h"
#include "noria/sync/record.h"
#include "noria/weights/rewrite.h"

namespace noria::resume {
namespace {

std::string result_key(const Result& result) { return fmt::format("{}/{}.json", kResultFolder, result.name()); }

std::string result_key(const Result& result, const std::string& file) {
  return fmt::format("{}/{}/{}", kResultFolder, result.name(), file);
}

Result parse_result(const record::json& fields) {
  const auto count = [&](const char* key) {
    return static_cast<std::int64_t>(record::read_count(fields, key, INT64_MAX));
  };
  return {record::read_name(fields.at("kind")),
          count("trainer"),
          count("step"),
          count("version"),
          fields.contains("reward") ? std::optional(fields.at("reward").get<double>()) : std::nullopt,
          fields.value("evaluation", ""),
          record::read_objects(fields.at("objects"))};
}

}  // namespace

std::string Result::name() const { return fmt::format("{:06}-{:010}-{}", generation, step, kind); }

void write_result(Bucket& bucket, Result result, const std::filesystem::path& folder) {
  result.objects.clear();
  for (const auto& entry : std::filesystem::directory_iterator(folder)) {
    const std::string file = entry.path().filename();
    if (!entry.is_regular_file() || !is_plain_name(file)) continue;
    result.objects.push_back(put_object(bucket, result_key(result, file), file, source_of(map_file(entry).bytes)));
  }
  std::ranges::sort(result.objects, {}, &ObjectRef::file);
  record::json fields{{"kind", result.kind},
                      {"trainer", result.generation},
                      {"step", result.step},
                      {"version", result.version},
                      {"objects", record::write_objects(result.objects)}};
  if (result.reward) fields.update({{"reward", *result.reward}, {"evaluation", result.evaluation}});
  put_object(bucket, result_key(result), "", source_of(bytes_of(record::serialize(fields))));
  if (!result.reward) return;

  std::vector<Result> beaten = list_results(bucket);
  std::erase_if(beaten, [&](const Result& other) {
    return !other.reward || other.evaluation != result.evaluation || other.name() >= result.name();
  });
  // Otherwise one damaged upload would leave the run with no best weights.
  if (!beaten.empty()) verify_result(bucket, result);
  for (const Result& other : beaten) remove_result(bucket, other);
}

void remove_result(Bucket& bucket, const Result& result) {
  bucket.remove(result_key(result));
  for (const ObjectRef& object : result.objects) bucket.remove(result_key(result, object.file));
}

std::vector<Result> list_results(Bucket& bucket) {
  std::vector<Result> results;
  for (const std::string& key : bucket.list(kResultFolder)) {
    if (std::ranges::count(key, '/') != 1 || !key.ends_with(".json")) continue;
    try {
      results.push_back(record::parse(fetch_record(bucket, key), url_of(bucket, key), parse_result));
    } catch (const NotFound& error) {
      spdlog::debug("a better result has just replaced this one: {}", error.what());
    } catch (const Corrupt& error) {
      spdlog::warn("passing over a result: {}", error.what());
    }
  }
  return results;
}

void read_result(Bucket& bucket, const Result& result, const std::filesystem::path& folder) {
  const PendingOutput output(folder, PendingOutput::Kind::kFolder);
  for (const ObjectRef& object : result.objects) {
    write_file(output.path() / object.file,
               [&](const ByteSink& sink) { fetch_object(bucket, result_key(result, object.file), object, sink); });
  }
  output.commit();
}

void verify_result(Bucket& bucket, const Result& result) {
  for (const ObjectRef& object : result.objects) {
    fetch_object(bucket, result_key(result, object.file), object, [](Bytes) {});
  }
}

}  // namespace noria::resume
