#pragma once

#include "noria/base/error.h"
#include "noria/store/in_flight.h"
#include "noria/store/s3_client.h"

namespace noria::store {

// The server has dropped a multipart upload, which must start again from its first byte.
class UploadLost : public Retryable {
 public:
  using Retryable::Retryable;
};

// The creation of one object: by one request if it fits a part, else by parts that go up while more are appended.
// Destruction before finish() has created it aborts the upload.
class S3Upload {
 public:
  // Streams the object that is under the key now.
  using ReadBack = std::function<void(const ByteSink&)>;

  // `conditional` says whether the server honours If-None-Match.
  S3Upload(S3Client& client, std::string key, bool conditional, std::stop_token stop);
  ~S3Upload();

  void append(Bytes bytes);
  // False if the key is taken. After a lost acknowledgement, `read_back` tells whether that was by this upload.
  bool finish(const ReadBack& read_back);

 private:
  struct Part {
    std::string etag;
    std::string sha256;
  };

  void send_part();
  S3Request about_upload(std::string method) const { return {std::move(method), key_, {{"uploadId", upload_id_}}}; }
  bool finish_whole(const ReadBack& read_back);
  bool finish_parts(const ReadBack& read_back);
  bool is_stored(const ReadBack& read_back) const;

  S3Client& client_;
  const std::string key_;
  const bool conditional_;
  const std::stop_token stop_;
  std::string buffer_;
  // Empty unless the server holds parts.
  std::string upload_id_;
  std::vector<Part> parts_;
  InFlight<Part> sending_;
};

}  // namespace noria::store
