noria_library(weights
  SOURCES checkpoint.cpp dtype.cpp hash.cpp safetensors_reader.cpp safetensors_writer.cpp tensor.cpp
  LINKS noria_base
  PRIVATE_LINKS nlohmann_json::nlohmann_json simdjson::simdjson PkgConfig::hwy PkgConfig::xxhash)
