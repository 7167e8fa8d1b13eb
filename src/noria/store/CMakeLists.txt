noria_library(store
  SOURCES bucket.cpp directory_bucket.cpp http_pool.cpp mounts.cpp pacing.cpp retries.cpp s3_bucket.cpp
          s3_client.cpp s3_settings.cpp s3_upload.cpp
  LINKS noria_base
  PRIVATE_LINKS CURL::libcurl OpenSSL::Crypto pugixml::pugixml)
