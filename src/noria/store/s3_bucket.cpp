#include "noria/store/s3_bucket.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <utility>

#include "noria/base/huge_pages.h"
#include "noria/base/random_id.h"
#include "noria/store/s3_upload.h"

namespace noria::store {
namespace {

constexpr int kMaxUploadRounds = 3;

std::string checked(std::string key) {
  if (!is_valid_key(key)) throw BadInput("'{}' is not a valid key in a bucket", key);
  return key;
}

class S3Bucket final : public Bucket {
 public:
  enum class Preconditions { kUnknown, kHonoured, kIgnored };
  // What a bucket shares with its stoppable views.
  struct Shared {
    explicit Shared(S3Settings settings) : client(std::move(settings)) {}
    S3Client client;
    std::atomic<Preconditions> preconditions = Preconditions::kUnknown;
  };

  S3Bucket(std::shared_ptr<Shared> shared, std::stop_token stop)
      : shared_(std::move(shared)), client_(shared_->client), settings_(client_.settings()), stop_(std::move(stop)) {}

  std::string url() const override { return settings_.url; }
  Seconds poll_interval() const override { return client_.poll_interval(); }
  std::size_t parallelism() const override { return settings_.concurrency; }
  std::shared_ptr<Bucket> stopped_by(const std::stop_token& stop) override {
    return std::make_shared<S3Bucket>(shared_, stop);
  }

  bool put(const std::string& key, const ByteSource& content) override {
    checked(key);
    check_writable();
    for (int round = 1;; ++round) {
      try {
        S3Upload upload(client_, key, shared_->preconditions == Preconditions::kHonoured, stop_);
        content([&](Bytes piece) { upload.append(piece); });
        return upload.finish([&](const ByteSink& sink) { get(key, sink); });
      } catch (const UploadLost&) {
        if (round == kMaxUploadRounds) throw;
      }
    }
  }

  void get(const std::string& key, const ByteSink& sink) override { get_range(key, 0, UINT64_MAX, sink); }

  // The first part goes straight to the sink. Its headers give the size, and the next parts start beside it.
  void get_range(const std::string& key, std::uint64_t first, std::uint64_t size, const ByteSink& sink) override {
    if (size == 0) return;
    const std::uint64_t limit = first + size;
    std::optional<Extent> extent;
    InFlight<std::string> parts(stop_);
    std::uint64_t requested = first + settings_.part_bytes;
    std::string spare;
    const auto request_more = [&] {
      for (; requested < std::min(extent->size.value_or(0), limit) && parts.size() < settings_.concurrency;
           requested += settings_.part_bytes) {
        parts.start([this, key, extent, limit, offset = requested,
                     part = std::exchange(spare, {})](const std::stop_token& stop) mutable {
          part.clear();
          part.reserve(std::min(settings_.part_bytes, *extent->size - offset));
          prefer_huge_pages(std::as_writable_bytes(std::span(part.data(), part.capacity())));
          client_.read_part(key, offset, extent, [&](Bytes piece) { part += text_of(piece); }, stop, limit);
          return std::move(part);
        });
      }
    };
    const auto pass_on = [&](Bytes piece) {
      request_more();
      sink(piece);
    };
    client_.read_part(checked(key), first, extent, pass_on, stop_, limit);
    while (parts.size() > 0) {
      std::string part = parts.collect();
      pass_on(bytes_of(part));
      spare = std::move(part);
    }
  }

  std::vector<std::string> list(const std::string& folder) override { return list_after(folder, ""); }

  std::vector<std::string> list_after(const std::string& folder, const std::string& after) override {
    const std::string prefix = fmt::format("{}{}/", settings_.prefix, checked(folder));
    S3Request request{"GET", "", {{"list-type", "2"}, {"prefix", prefix}}};
    if (!after.empty()) request.query["start-after"] = settings_.prefix + after;
    std::vector<std::string> keys;
    for (bool more = true; more;) {
      const pugi::xml_document page = listing(request, "ListBucketResult");
      for (const pugi::xml_node entry : page.document_element().children("Contents")) {
        // What is not a valid key is another tool's, such as the marker of a folder.
        if (std::string key = key_in(entry, prefix); is_valid_key(key) && key > after) keys.push_back(std::move(key));
      }
      more = turn_page(page, request, {{"continuation-token", "NextContinuationToken"}});
    }
    std::ranges::sort(keys);
    return keys;
  }

  void remove(const std::string& key) override {
    const S3Request request{"DELETE", checked(key)};
    const S3Response response = client_.send(request, stop_);
    if (!response.ok() && (response.status != 404 || response.code == "NoSuchBucket")) client_.fail(request, response);
  }

  // Creates one key twice, which also shows whether the server refuses the second time.
  void check_writable() override {
    if (shared_->preconditions != Preconditions::kUnknown) return;
    S3Request probe{.method = "PUT", .key = "probe-" + random_id(), .only_if_absent = true};
    S3Response response = client_.send(probe, stop_);
    if (response.status == 501) probe.only_if_absent = false;
    if (response.ok() || response.status == 501) response = client_.send(probe, stop_);
    if (!response.ok() && response.status != 412) client_.fail(probe, response);
    try {
      remove(probe.key);
    } catch (const BadInput&) {
      spdlog::warn("nothing can be deleted from {}, so old versions will pile up", url());
    }
    if (response.ok()) {
      spdlog::warn("{} has no conditional writes, so two trainers that write at the same instant go unnoticed", url());
    }
    shared_->preconditions = response.ok() ? Preconditions::kIgnored : Preconditions::kHonoured;
  }

  void discard_unfinished(const std::string& folder) override {
    const std::string prefix = fmt::format("{}{}/", settings_.prefix, checked(folder));
    S3Request request{"GET", "", {{"uploads", ""}, {"prefix", prefix}}};
    try {
      for (bool more = true; more;) {
        const pugi::xml_document page = listing(request, "ListMultipartUploadsResult");
        for (const pugi::xml_node upload : page.document_element().children("Upload")) {
          const std::string key = key_in(upload, prefix);
          if (is_valid_key(key)) client_.send({"DELETE", key, {{"uploadId", upload.child_value("UploadId")}}}, stop_);
        }
        more = turn_page(page, request, {{"key-marker", "NextKeyMarker"}, {"upload-id-marker", "NextUploadIdMarker"}});
      }
    } catch (const Error& error) {
      spdlog::info("unfinished uploads are left to the bucket's own expiry: {}", error.what());
    }
  }

  void check_readable() {
    listing({"GET", "", {{"list-type", "2"}, {"max-keys", "1"}, {"prefix", settings_.prefix + "run.json"}}},
            "ListBucketResult");
  }

 private:
  pugi::xml_document listing(const S3Request& request, const char* root) {
    pugi::xml_document page = client_.demand(request, stop_).document();
    if (!page.child(root)) throw Error("{} does not answer as S3 does: it sent no {}", settings_.address(), root);
    return page;
  }

  // Empty for an entry outside the folder.
  std::string key_in(const pugi::xml_node& entry, const std::string& prefix) const {
    const std::string key = entry.child_value("Key");
    return key.starts_with(prefix) ? key.substr(settings_.prefix.size()) : "";
  }

  // Sets each parameter from its element, and returns whether there is a next page. One may follow a short page.
  bool turn_page(const pugi::xml_document& page, S3Request& request,
                 const std::map<std::string, const char*>& markers) const {
    if (!page.document_element().child("IsTruncated").text().as_bool()) return false;
    const auto before = request.query;
    for (const auto& [parameter, element] : markers) {
      if (const std::string value = page.document_element().child_value(element); !value.empty()) {
        request.query[parameter] = value;
      }
    }
    if (request.query == before) throw Error("the listing of {} does not move on", url());
    return true;
  }

  const std::shared_ptr<Shared> shared_;
  S3Client& client_;
  const S3Settings& settings_;
  const std::stop_token stop_;
};

}  // namespace

std::shared_ptr<Bucket> open_s3_bucket(S3Settings settings) {
  auto bucket = std::make_shared<S3Bucket>(std::make_shared<S3Bucket::Shared>(std::move(settings)), std::stop_token());
  bucket->check_readable();
  return bucket;
}

}  // namespace noria::store
