#pragma once

#include "noria/store/bucket.h"
#include "noria/store/s3_settings.h"

namespace noria::store {

// A bucket that speaks S3. It is listed once, so that wrong credentials or a missing bucket throw BadInput here.
std::shared_ptr<Bucket> open_s3_bucket(S3Settings settings);

}  // namespace noria::store
