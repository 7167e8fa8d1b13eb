#include "noria/store/s3_upload.h"

#include <algorithm>
#include <sstream>
#include <utility>

namespace noria::store {
namespace {

constexpr std::size_t kMaxParts = 10'000;

}  // namespace

S3Upload::S3Upload(S3Client& client, std::string key, bool conditional, std::stop_token stop)
    : client_(client), key_(std::move(key)), conditional_(conditional), stop_(std::move(stop)), sending_(stop_) {}

S3Upload::~S3Upload() {
  sending_.clear();
  if (!upload_id_.empty()) client_.send_in_passing(about_upload("DELETE"));
}

void S3Upload::append(Bytes bytes) {
  const std::size_t part_bytes = client_.settings().part_bytes;
  while (!bytes.empty()) {
    if (buffer_.size() == part_bytes) send_part();
    const Bytes taken = slice(bytes, 0, part_bytes - buffer_.size());
    // Doubling would overshoot the part.
    if (2 * (buffer_.size() + taken.size()) > part_bytes || !upload_id_.empty()) buffer_.reserve(part_bytes);
    buffer_ += text_of(taken);
    bytes = bytes.subspan(taken.size());
  }
}

void S3Upload::send_part() {
  if (upload_id_.empty()) {
    const S3Response begun = client_.demand({"POST", key_, {{"uploads", ""}}}, stop_);
    upload_id_ = begun.document().document_element().child_value("UploadId");
    if (upload_id_.empty()) throw Error("the upload of {} was given no id", client_.url_of(key_));
  }
  if (sending_.size() == client_.settings().concurrency) parts_.push_back(sending_.collect());
  const std::size_t number = parts_.size() + sending_.size() + 1;
  if (number > kMaxParts) {
    throw BadInput("{} has over {} parts; raise the AWS setting multipart_chunksize", client_.url_of(key_), kMaxParts);
  }
  sending_.start([this, number, content = std::exchange(buffer_, {})](const std::stop_token& stop) {
    S3Request request = about_upload("PUT");
    request.query["partNumber"] = std::to_string(number);
    request.set_body(bytes_of(content));
    const S3Response response = client_.send(request, stop);
    if (response.code == "NoSuchUpload") throw UploadLost("the upload of {} was dropped", client_.url_of(key_));
    if (!response.ok()) client_.fail(request, response);
    return Part{response.header("etag"), request.body_sha256};
  });
}

bool S3Upload::finish(const ReadBack& read_back) {
  return upload_id_.empty() ? finish_whole(read_back) : finish_parts(read_back);
}

bool S3Upload::finish_whole(const ReadBack& read_back) {
  if (!conditional_ && client_.exists(key_, stop_)) return false;
  S3Request request{.method = "PUT", .key = key_, .only_if_absent = conditional_};
  request.set_body(bytes_of(buffer_));
  const S3Response response = client_.send(request, stop_);
  if (response.ok()) return true;
  if (response.status != 412) client_.fail(request, response);
  parts_ = {{"", request.body_sha256}};
  return response.repeated && is_stored(read_back);
}

bool S3Upload::finish_parts(const ReadBack& read_back) {
  send_part();
  while (sending_.size() > 0) parts_.push_back(sending_.collect());
  // Some servers that honour the condition on a PUT ignore it on completion.
  if (client_.exists(key_, stop_)) return false;

  pugi::xml_document document;
  pugi::xml_node root = document.append_child("CompleteMultipartUpload");
  root.append_attribute("xmlns") = "http://s3.amazonaws.com/doc/2006-03-01/";
  for (std::size_t i = 0; i < parts_.size(); ++i) {
    pugi::xml_node part = root.append_child("Part");
    part.append_child("PartNumber").text() = std::to_string(i + 1).c_str();
    part.append_child("ETag").text() = parts_[i].etag.c_str();
  }
  std::ostringstream text;
  document.save(text, "", pugi::format_raw);
  S3Request request = about_upload("POST");
  request.set_body(bytes_of(text.view()));
  request.only_if_absent = conditional_;
  S3Response response = client_.send(request, stop_);
  if (response.status == 501 && std::exchange(request.only_if_absent, false)) response = client_.send(request, stop_);
  if (response.ok()) {
    upload_id_.clear();
    return true;
  }
  const bool taken = response.status == 412 || response.code == "PreconditionFailed";
  const bool dropped = response.status == 409 || response.code == "ConditionalRequestConflict" ||
                       response.code == "NoSuchUpload" || response.code == "InvalidPart";
  if (!taken && !dropped) client_.fail(request, response);
  if (taken || client_.exists(key_, stop_)) return response.repeated && is_stored(read_back);
  throw UploadLost("the upload of {} was dropped ({})", client_.url_of(key_), response.code);
}

bool S3Upload::is_stored(const ReadBack& read_back) const {
  const std::size_t part_bytes = client_.settings().part_bytes;
  std::vector<std::string> digests;
  std::string part;
  read_back([&](Bytes piece) {
    while (!piece.empty()) {
      if (part.size() == part_bytes) digests.push_back(sha256_hex(bytes_of(std::exchange(part, {}))));
      const Bytes taken = slice(piece, 0, part_bytes - part.size());
      part += text_of(taken);
      piece = piece.subspan(taken.size());
    }
  });
  digests.push_back(sha256_hex(bytes_of(part)));
  return std::ranges::equal(digests, parts_, {}, {}, &Part::sha256);
}

}  // namespace noria::store
